"""Anchors and proposals: the boxes that a model makes for itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.terms import YACS, Terms
from d2_ddp_guard.core.words import listed

ANCHORS_INVALID = Rule(
    "anchors-invalid",
    "error",
    cause="The anchor lists do not fit the feature levels, or an anchor is not finite or has no area.",
    unguarded="`Input boxes to Box2BoxTransform are not valid!`",
    remedy="Correct `MODEL.ANCHOR_GENERATOR`. If they turn bad mid-run, run `d2-guard doctor`.",
)
PROPOSALS_INVALID = Rule(
    "proposals-invalid",
    "error",
    cause="A proposal generator gives boxes that are not finite, or are inverted.",
    unguarded="`Input boxes to Box2BoxTransform are not valid!`, or a NaN loss some steps later.",
    remedy="Filter, clip and order the generator's boxes, as detectron2's RPN does.",
)

_CORRUPTION_FIX = (
    "anchors never depend on the data or the labels, so something overwrote them: look for an in-place edit "
    "of the anchors in your code, then for corrupt memory or transfers between GPUs (try NCCL_P2P_DISABLE=1)"
)


def _faulty(boxes: NDArray[Any], *, allow_empty: bool) -> NDArray[np.bool_]:
    with np.errstate(invalid="ignore"):
        sides = boxes[:, 2:4] if boxes.shape[1] == 5 else boxes[:, 2:] - boxes[:, :2]
    too_small = sides < 0 if allow_empty else sides <= 0
    return np.asarray(too_small.any(axis=1) | ~np.isfinite(boxes).all(axis=1))


def _describe(groups: Sequence[NDArray[Any]], *, allow_empty: bool) -> tuple[int, int, dict[int, str]]:
    """How many boxes are faulty, of how many, and the first faulty box of each group."""
    faulty = [boxes[_faulty(boxes, allow_empty=allow_empty)] for boxes in groups]
    first = {index: listed([f"{each:g}" for each in boxes[0]]) for index, boxes in enumerate(faulty) if len(boxes)}
    return sum(map(len, faulty)), sum(map(len, groups)), first


def _config_fix(terms: Terms) -> str:
    return (
        f"give {terms.anchor_sizes} and {terms.anchor_ratios} positive numbers, as one list for all feature "
        "levels or as one equally long list for each level"
    )


def check_anchors(
    module: str, levels: Sequence[NDArray[Any]], *, were_valid: bool, terms: Terms = YACS
) -> list[Finding]:
    count, total, first = _describe(levels, allow_empty=False)
    if not count:
        return []
    return [
        ANCHORS_INVALID.finding(
            f"{count:,} of {total:,} anchors from {module} are not finite or have no area",
            count=count,
            evidence=[f"feature level {level}: [{box}]" for level, box in first.items()],
            fix=_CORRUPTION_FIX if were_valid else _config_fix(terms),
        )
    ]


def anchors_cannot_be_built(reason: str, settings: Sequence[str]) -> Finding:
    return ANCHORS_INVALID.finding(f"the anchors cannot be built: {reason}", evidence=settings, fix=_config_fix(YACS))


def check_proposals(module: str, images: Sequence[NDArray[Any]]) -> list[Finding]:
    count, total, first = _describe(images, allow_empty=True)
    if not count:
        return []
    return [
        PROPOSALS_INVALID.finding(
            f"{count:,} of {total:,} proposals from {module} are not finite or are inverted",
            count=count,
            evidence=[f"image {image} of the batch: [{box}]" for image, box in first.items()],
            fix=f"make {module} give XYXY boxes with x0 <= x1 and y0 <= y1; keep only the finite ones, "
            "then use Boxes.clip and Boxes.nonempty, as detectron2's RPN does",
        )
    ]
