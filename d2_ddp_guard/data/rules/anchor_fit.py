"""Checks that the anchors have the sizes and shapes of the objects."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from d2_ddp_guard.core import Finding, Rule, Vocabulary
from d2_ddp_guard.data import Floats, Mask, geometry

ANCHORS_MISS_OBJECTS = Rule(
    "anchors-miss-objects",
    "warning",
    cause="After the configured resize, over 20% of the objects have no anchor that reaches the matcher's lower IoU "
    "threshold. Its forced low-quality matches are left aside.",
    unguarded="Low AP, mostly on small or thin objects.",
    remedy="Use the sizes and ratios that the finding suggests, or larger images.",
)

_MISSED_SHARE = 0.2

Trial = Callable[[list[list[int]], list[float]], Mask]
"""Which boxes anchors of other sizes and ratios would miss."""


@dataclass(frozen=True)
class Anchors:
    """Describes a model's anchor grid."""

    cells: Sequence[Floats]
    """For each feature level, the XYXY anchors around a grid point."""
    strides: Sequence[float]
    offset: float


def best_overlaps(boxes: Floats, anchors: Anchors) -> Floats:
    """Returns each box's best IoU with any anchor.

    For each shape, that is at the grid point nearest the box's centre.
    """
    best = np.zeros(len(boxes))
    for cells, stride in zip(anchors.cells, anchors.strides, strict=True):
        steps = np.round((boxes[:, :2] + boxes[:, 2:]) / 2 / stride - anchors.offset).clip(min=0)
        points = np.tile((steps + anchors.offset) * stride, 2)
        best = np.max([best, *(geometry.paired_iou(points + cell, boxes) for cell in cells)], axis=0)
    return best


def check_fit(boxes: Floats, missed: Mask, anchors: Anchors, try_anchors: Trial, terms: Vocabulary) -> list[Finding]:
    """Warns if too many objects fit no anchor.

    `boxes` are XYXY at training size, and `missed` marks those that the model's `anchors` do not reach.
    """
    if missed.mean() <= _MISSED_SHARE:
        return []
    sides = boxes[:, 2:] - boxes[:, :2]
    scales, shapes = np.sqrt(sides.prod(axis=1)), sides[:, 1] / sides[:, 0]
    levels = len(anchors.cells)
    per_level = 1 if levels > 1 and len(anchors.cells[0]) <= 3 else 3 if levels > 1 else 5
    spread = np.geomspace(np.quantile(scales, 0.05), np.quantile(scales, 0.95), levels * per_level)
    sizes = np.maximum(np.round(spread), 1).astype(int).reshape(levels, per_level).tolist()
    ratios = sorted({float(f"{ratio:.2g}") for ratio in np.quantile(shapes, [0.1, 0.5, 0.9])})
    before, after = 1 - missed.mean(), 1 - try_anchors(sizes, ratios).mean()
    fix = f"set {terms.anchor_sizes} '{sizes}' and {terms.anchor_ratios} '{[ratios]}', which reach {after:.0%}"
    if after < 1 - _MISSED_SHARE:
        finest = min(anchors.strides)
        larger = f"raise {terms.train_size} or tile the images: the finest anchors are {finest:g} px apart"
        fix = f"{larger}; also {fix}" if after > before else larger
    small, middle, large = np.quantile(scales[missed], [0.1, 0.5, 0.9])
    evidence = [
        f"{missed.sum():,} of {len(boxes):,} objects measured overlap no anchor enough to be matched to it",
        f"those are {small:.0f} to {large:.0f} px across (median {middle:.0f}), and their median height is "
        f"{np.median(shapes[missed]):.2g} times their width",
    ]
    message = f"the anchors reach only {before:.0%} of the objects at training size"
    return [ANCHORS_MISS_OBJECTS.finding(message, count=missed.sum(), evidence=evidence, fix=fix)]
