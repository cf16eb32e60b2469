"""Puts ground truth that is on the host before the rules that files and records go through."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from d2_ddp_guard.core import YACS, Terms
from d2_ddp_guard.data import ROUNDING_PIXELS, XYWH, XYWHA, XYXY, Fault, Floats, Head, Kind, Mask, Table
from d2_ddp_guard.data.checks import find_faults
from d2_ddp_guard.data.rules.boxes import BOX_DEGENERATE, BOX_OUTSIDE_IMAGE
from d2_ddp_guard.data.rules.classes import CATEGORY_INVALID
from d2_ddp_guard.step.ground_truth import GroundTruth

_MODES = {"xywh": XYWH, "cxcywha": XYWHA}
_NOT_IN_AN_IMAGE = ("3d", "unknown")


def table_of(truths: Sequence[GroundTruth], name: str, kind: Kind = "sample", terms: Terms = YACS) -> Table:
    counts = [len(truth.boxes) for truth in truths]
    return Table(
        name=name,
        kind=kind,
        terms=terms,
        file_names=[truth.file_name for truth in truths],
        image_ids=[truth.image_id for truth in truths],
        sizes=np.array([_width_and_height(truth) for truth in truths]),
        image=np.repeat(np.arange(len(truths)), counts),
        position=np.concatenate([np.arange(count) for count in counts]),
        boxes=np.concatenate([_four_numbers(truth) for truth in truths]),
        modes=np.repeat([_MODES.get(truth.box_format, XYXY) for truth in truths], counts),
        categories=np.concatenate([_or_zeros(truth.labels, truth) for truth in truths]).astype(float),
        crowd=np.concatenate([_or_zeros(truth.ignored, truth) for truth in truths]).astype(bool),
    )


def check_truth(truth: GroundTruth, head: Head | None, name: str, terms: Terms = YACS) -> list[Fault]:
    if _plainly_sound(truth, head):
        return []
    faults = find_faults(table_of([truth], name, terms=terms), head)
    # Without a known head, any number may be a class.
    faults = [fault for fault in faults if head is not None or fault.finding.rule != CATEGORY_INVALID.id]
    return faults if truth.box_format in ("xyxy", "xywh") else [_as_stored(fault, truth) for fault in faults]


def is_unsafe(fault: Fault, needs_area: bool = True) -> bool:
    """Whether the model would crash on these objects, give NaN, or train them as background."""
    return fault.finding.rule != BOX_OUTSIDE_IMAGE.id and (needs_area or fault.finding.rule != BOX_DEGENERATE.id)


def rows_without(faults: Sequence[Fault]) -> Mask:
    return np.asarray(~np.any([fault.rows for fault in faults], axis=0))


def _plainly_sound(truth: GroundTruth, head: Head | None) -> bool:
    """A few array operations that clear nearly every sample. The rules decide about the rest."""
    if not len(truth.boxes):
        return True
    labels = truth.labels
    if head and labels is not None and not ((labels >= 0) & (labels < head.count) & (labels == labels.round())).all():
        return False
    if truth.box_format == "cxcywha":
        return False
    boxes = truth.corners if truth.box_format == "xywh" else _four_numbers(truth)
    starts, ends, size = boxes[:, :2], boxes[:, 2:], _width_and_height(truth)
    if np.isnan(size).any():
        return bool(np.isfinite(boxes).all() and (starts < ends).all())
    return bool(((starts >= 0) & (starts < ends) & (starts < size) & (ends <= size + ROUNDING_PIXELS)).all())


def _four_numbers(truth: GroundTruth) -> Floats:
    """A 3D box stands in as a square of its smallest size, which is as finite and as empty as the box is."""
    if truth.box_format in ("xyxy", "xywh"):
        return np.asarray(truth.boxes, dtype=float)
    if truth.box_format in _NOT_IN_AN_IMAGE:
        side = truth.boxes[:, 3:6].min(axis=1) if truth.box_format == "3d" else np.ones(len(truth.boxes))
        boxes = np.column_stack([np.zeros((len(side), 2)), side, side])
    else:
        with np.errstate(invalid="ignore"):
            boxes = truth.boxes[:, :4] if truth.box_format == "cxcywha" else truth.corners
    # After the yaw come velocities, which are NaN where they are not known.
    return np.where(np.isfinite(truth.boxes[:, :7]).all(axis=1, keepdims=True), boxes, np.nan).astype(float)


def _width_and_height(truth: GroundTruth) -> Floats:
    if truth.image_size is None or truth.box_format in _NOT_IN_AN_IMAGE:
        return np.full(2, np.nan)
    height, width = truth.image_size
    return np.array([float(width), float(height)])


def _or_zeros(column: np.ndarray | None, truth: GroundTruth) -> np.ndarray:
    return np.zeros(len(truth.boxes)) if column is None else column


def _as_stored(fault: Fault, truth: GroundTruth) -> Fault:
    """Examples show the numbers that the user can search for."""
    examples = [
        {**each, "bbox": [float(f"{number:.7g}") for number in truth.boxes[each["object"]]]} if "bbox" in each else each
        for each in fault.finding.examples
    ]
    return replace(fault, finding=replace(fault.finding, examples=examples))
