"""What the model of a plain loop asks of its targets, as far as it can be told by looking at it."""

from dataclasses import dataclass
from typing import Any

import torch

from d2_ddp_guard.data import Head

_TORCHVISION = "torchvision.models.detection."
# By the module that defines the forward: where the count is, whether label -1 is ignored, whether 0 is background.
_TORCHVISION_HEADS = {
    "generalized_rcnn": ("roi_heads.box_predictor.cls_score.out_features", True, True),
    "ssd": ("head.classification_head.num_columns", False, True),
    "retinanet": ("head.classification_head.num_classes", False, False),
    "fcos": ("head.classification_head.num_classes", True, False),
}


@dataclass(frozen=True)
class Detector:
    name: str
    head: Head | None
    is_torchvision: bool = False
    """Its targets reach torchvision's own code as they are."""
    zero_is_background: bool = False


def describe(model: torch.nn.Module, num_classes: int | None) -> Detector:
    """`model` is unwrapped. A count in it wins over `num_classes`, since it is the one that a label must fit."""
    name, given = type(model).__name__, Head(num_classes) if num_classes else None
    family = _home_of_forward(model).removeprefix(_TORCHVISION)
    # A forward or a transform of the user's may convert the boxes and renumber the labels.
    if (
        family not in _TORCHVISION_HEADS
        or _home_of_forward(getattr(model, "transform", None)) != _TORCHVISION + "transform"
    ):
        return Detector(name, given)
    path, ignores_minus_one, zero_is_background = _TORCHVISION_HEADS[family]
    count: Any = model
    for part in path.split("."):
        count = getattr(count, part, None)
    if not isinstance(count, int):
        return Detector(name, given, is_torchvision=True)
    key = "num_classes (which counts the background)" if zero_is_background else "num_classes"
    return Detector(name, Head(count, key, ignores_minus_one), True, zero_is_background)


def _home_of_forward(module: object) -> str:
    return getattr(getattr(module, "forward", None), "__module__", None) or ""
