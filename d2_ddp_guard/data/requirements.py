"""What a config asks of its data, as plain facts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from d2_ddp_guard.core import YACS, Terms


@dataclass(frozen=True)
class Head:
    """What a model accepts as class ids."""

    count: int
    key: str = "num_classes"
    """Where the user sets `count`."""
    ignores_minus_one: bool = True
    unread_keys: Mapping[str, int] = field(default_factory=dict)
    """Class counts set in the config for heads that this model does not have."""


@dataclass(frozen=True, kw_only=True)
class Requirements:
    """The default knows no config: a fault is then reported only if it is one under any config that uses the field."""

    terms: Terms = YACS
    head: Head | None = None
    masks: bool | None = None
    mask_format: str | None = None
    keypoints: int | None = None
    """How many the head predicts; 0 if it is off."""
    fewest_keypoints: int = 0
    """Images with fewer labelled keypoints are left out."""
    needs_flip_map: bool = False
    skips_empty_images: bool = False
    semantic_head: Head | None = None
    semantic_ignore: int = 255
    most_detections: int = 100
    oks_sigmas: int = 17
