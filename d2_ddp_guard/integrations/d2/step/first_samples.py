"""A custom mapper may spoil boxes that were sound in the dataset. The first few samples together can show that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import ROUNDING_PIXELS, Table
from d2_ddp_guard.data.geometry import AS_XYWH
from d2_ddp_guard.data.pool import FormatPool
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.box_hints import converted_twice
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, BOX_OUTSIDE_IMAGE, check_boxes
from d2_ddp_guard.integrations.d2.loading import samples
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.samples import table_of
from d2_ddp_guard.step.state import StepState

_FEWEST_BOXES, _FEWEST_IMAGES = 16, 4
_MOST_MASKS_OF_AN_IMAGE = 8
_TELLING_SHARE, _UNSCALED_SHARE = 0.5, 0.2


class _Sample(NamedTuple):
    truth: GroundTruth
    mask_extents: np.ndarray
    tensor_size: tuple[float, ...]


class FirstSamplesCheck(Check):
    """For a model that is known to take XYXY boxes in pixels. It judges once."""

    label = "the first mapped samples"

    def __init__(self) -> None:
        self._pool: FormatPool[_Sample | None] = FormatPool()

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        return self._pool.add(map(_read, samples.batch_in(call)), _judge)


def _read(sample: Mapping[str, Any]) -> _Sample | None:
    instances = samples.instances_in(sample)
    truth = samples.truth_of(sample, instances)
    if truth.box_format != "xyxy" or not len(truth.boxes):
        return None
    size = tuple(getattr(truth.image, "shape", (np.nan, np.nan))[-2:])
    return _Sample(replace(truth, image=None, boxes=truth.boxes.copy()), _mask_extents(instances), size)


def _judge(pooled: Sequence[_Sample | None]) -> list[Finding] | None:
    read = [each for each in pooled if each]
    if len(read) < _FEWEST_IMAGES or sum(len(each.truth.boxes) for each in read) < _FEWEST_BOXES:
        return None
    table = table_of([each.truth for each in read], "the first mapped samples", "records")
    extents = np.concatenate([each.mask_extents for each in read])
    sizes = np.array([each.tensor_size for each in read], dtype=float)[:, ::-1]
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
