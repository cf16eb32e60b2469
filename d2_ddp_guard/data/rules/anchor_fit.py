"""Do the anchors have the sizes and shapes of the objects?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from d2_ddp_guard.core import YACS, Finding, Rule, Terms
from d2_ddp_guard.data import Floats, Mask

ANCHORS_MISS_OBJECTS = Rule(
    "anchors-miss-objects",
    "warning",
    cause="After the configured resize, over 20% of the objects have no anchor that reaches the matcher's lower IoU "
    "threshold. Its forced low-quality matches are left aside.",
    unguarded="Low AP, mostly on small or thin objects.",
    remedy="Use the sizes and ratios that the finding suggests, or larger images.",
)

_MISSED_SHARE = 0.2


@dataclass(frozen=True)
class Anchors:
    cells: Sequence[Floats]
    """For each feature level, the XYXY anchors around a grid point."""
    strides: Sequence[float]
    offset: float


def best_overlaps(boxes: Floats, anchors: Anchors) -> Floats:
    """Each box's best IoU with any anchor. For every shape, that is the one at the grid point nearest its centre."""
    best, areas = np.zeros(len(boxes)), (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    for cells, stride in zip(anchors.cells, anchors.strides, strict=True):
        steps = np.round((boxes[:, :2] + boxes[:, 2:]) / 2 / stride - anchors.offset).clip(min=0)
        placed = cells[None] + np.tile((steps + anchors.offset) * stride, 2)[:, None]
        shared = np.minimum(placed[..., 2:], boxes[:, None, 2:]) - np.maximum(placed[..., :2], boxes[:, None, :2])
        intersection = shared.clip(min=0).prod(axis=2)
        union = areas[:, None] + (cells[:, 2:] - cells[:, :2]).prod(axis=1) - intersection
        best = np.maximum(best, (intersection / union).max(axis=1))
    return best


def check_fit(
    boxes: Floats,
    anchors: Anchors,
    is_background: Callable[[Floats], Mask],
    make: Callable[[list[list[int]], list[float]], Anchors],
    terms: Terms = YACS,
) -> list[Finding]:
    """`boxes` are XYXY at training size. `is_background` is the model's matcher; `make` builds other anchors."""
    missed = is_background(best_overlaps(boxes, anchors))
    if missed.mean() <= _MISSED_SHARE:
        return []
    sides = boxes[:, 2:] - boxes[:, :2]
    scales, shapes = np.sqrt(sides.prod(axis=1)), sides[:, 1] / sides[:, 0]
    levels = len(anchors.cells)
    per_level = 1 if levels > 1 and len(anchors.cells[0]) <= 3 else 3 if levels > 1 else 5
    spread = np.geomspace(np.quantile(scales, 0.05), np.quantile(scales, 0.95), levels * per_level)
    sizes = np.maximum(np.round(spread), 1).astype(int).reshape(levels, per_level).tolist()
    ratios = sorted({float(f"{ratio:.2g}") for ratio in np.quantile(shapes, [0.1, 0.5, 0.9])})
    before, after = 1 - missed.mean(), 1 - is_background(best_overlaps(boxes, make(sizes, ratios))).mean()
    fix = f"set {terms.anchor_sizes} '{sizes}' and {terms.anchor_ratios} '{[ratios]}', which reach {after:.0%}"
    if after < 1 - _MISSED_SHARE:
        larger = (
            f"raise {terms.train_size} or tile the images: the finest anchors are {min(anchors.strides):g} px apart"
        )
        fix = f"{larger}; also {fix}" if after > before else larger
    small, middle, large = np.quantile(scales[missed], [0.1, 0.5, 0.9])
    return [
        ANCHORS_MISS_OBJECTS.finding(
            f"the anchors reach only {before:.0%} of the objects at training size",
            count=missed.sum(),
            evidence=[
                f"{missed.sum():,} of {len(boxes):,} objects measured have no anchor at the matcher's lower threshold",
                f"those are {small:.0f} to {large:.0f} px across (median {middle:.0f}), and their median height is "
                f"{np.median(shapes[missed]):.2g} of their width",
            ],
            fix=fix,
        )
    ]
