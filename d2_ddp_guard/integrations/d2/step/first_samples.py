"""A custom mapper may spoil boxes that were sound in the dataset. The first few samples together can show that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.data.geometry import AS_XYWH, ROUNDING_PIXELS
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.box_hints import converted_twice
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, BOX_OUTSIDE_IMAGE, check_boxes
from d2_ddp_guard.data.table import Table
from d2_ddp_guard.integrations.d2.loading import samples
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.samples import table_of

_FEWEST_BOXES, _FEWEST_IMAGES, _MOST_IMAGES = 16, 4, 64
_MOST_MASKS_OF_AN_IMAGE = 8
_TELLING_SHARE, _UNSCALED_SHARE = 0.5, 0.2


class FirstSamples:
    """For a model that is known to take XYXY boxes in pixels. It judges once, and then costs nothing."""

    def __init__(self) -> None:
        self._truths: list[GroundTruth] = []
        self._extents: list[np.ndarray] = []
        self._tensor_sizes: list[tuple[float, ...]] = []
        self._images_left = _MOST_IMAGES

    def add(self, batch: Sequence[Mapping[str, Any]]) -> list[Finding]:
        if self._images_left <= 0:
            return []
        self._images_left -= len(batch)
        for sample in batch:
            instances = samples.instances_in(sample)
            truth = samples.truth_of(sample, instances)
            if truth.box_format == "xyxy" and len(truth.boxes):
                self._truths.append(replace(truth, image=None, boxes=truth.boxes.copy()))
                self._extents.append(_mask_extents(instances))
                self._tensor_sizes.append(tuple(getattr(sample.get("image"), "shape", (np.nan, np.nan))[-2:]))
        if len(self._truths) < _FEWEST_IMAGES or sum(map(len, self._extents)) < _FEWEST_BOXES:
            return []
        table, extents = table_of(self._truths, "the first mapped samples", "records"), np.concatenate(self._extents)
        self._images_left, self._truths, self._extents = 0, [], []
        sizes = np.array(self._tensor_sizes, dtype=float)[:, ::-1]
        return _left_unconverted(table) or _converted_twice(table, extents) or _left_unscaled(table, sizes)


def _mask_extents(instances: Any) -> np.ndarray:
    """NaN for the objects whose mask is not read."""
    extents = np.full((len(instances), 4), np.nan)
    if instances.has("gt_masks") and hasattr(instances.gt_masks, "get_bounding_boxes"):
        masks = instances.gt_masks[:_MOST_MASKS_OF_AN_IMAGE]
        extents[: len(masks)] = masks.get_bounding_boxes().tensor.cpu().numpy()
    return extents


def _left_unconverted(table: Table) -> list[Finding]:
    for fault in check_boxes(table):
        if fault.verdict and fault.verdict.actual is AS_XYWH:
            fix = "in your mapper, convert each box with BoxMode.convert(box, mode, BoxMode.XYXY_ABS) before Boxes()"
            return [replace(fault.finding, fix=fix)]
        if fault.finding.rule == BBOX_NORMALIZED.id and fault.rows.mean() > _TELLING_SHARE:
            return [replace(fault.finding, fix="have your mapper give gt_boxes in pixels of the resized image")]
    return []


def _converted_twice(table: Table, extents: np.ndarray) -> list[Finding]:
    telling = converted_twice(table.corners, extents, table.object_sizes[:, 1])
    masked = int(np.isfinite(extents).all(axis=1).sum())
    if masked < _FEWEST_BOXES / 2 or telling.sum() < _TELLING_SHARE * masked:
        return []
    finding = BBOX_MODE_MISMATCH.finding(
        f"the boxes of {table.name} were already XYXY when they were converted from XYWH",
        count=telling.sum(),
        evidence=[f"{telling.sum()} of {masked} boxes start at their mask's y0, and end at its y0 + y1"],
        examples=table.examples(telling),
        fix='where your mapper rewrites "bbox" as XYXY, also set "bbox_mode" to BoxMode.XYXY_ABS',
    )
    return [finding]


def _left_unscaled(table: Table, tensor_sizes: np.ndarray) -> list[Finding]:
    """Each step compares the boxes with the size that `Instances` declares, which need not be the image's."""
    sizes, corners = tensor_sizes[table.image] + ROUNDING_PIXELS, table.corners
    rows = ((corners[:, 2:] > sizes) & (table.object_sizes > sizes)).any(axis=1)
    if rows.mean() < _UNSCALED_SHARE:
        return []
    image = table.image[rows][0]
    finding = BOX_OUTSIDE_IMAGE.finding(
        f"{rows.sum()} of {len(rows)} boxes of {table.name} leave the image tensor, which is smaller than they assume",
        count=rows.sum(),
        evidence=[
            "the tensor is {:g}x{:g}, but its Instances are for {:g}x{:g}".format(
                *tensor_sizes[image], *table.sizes[image]
            )
        ],
        examples=table.examples(rows),
        fix="apply the image's resize or crop to the annotations too, with transform_instance_annotations",
    )
    return [finding]
