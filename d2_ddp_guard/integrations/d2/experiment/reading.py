"""Locates the painted area and the labels in a mapper's output for a synthetic image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks, RotatedBoxes

from d2_ddp_guard.data import Floats, Mask
from d2_ddp_guard.data.rules.pipelines import Look
from d2_ddp_guard.integrations.d2.experiment.painting import GROUND, PAINT, PAINTED_LABEL

_SAMPLES_A_SIDE, _FEWEST_SAMPLES, _MOST_CHANNELS = 400, 16, 8
# A rectangle that is turned by 45 degrees fills half of its extent.
_LEAST_FILL = 0.4
_MOST_COVER, _MOST_TILED, _MOST_BROKEN_ROWS, _FEWEST_A_SIDE = 0.25, 0.5, 0.05, 4


@dataclass(frozen=True)
class Paint:
    """The painted area of a mapped sample: the pixels where it differs from the mapped blank image.

    Taking that difference works under any scaling, padding or mixing of images.
    """

    mask: Mask
    stride: int
    colour: Floats
    """The mean absolute difference in each channel, over the painted area."""
    ground: float
    size: tuple[int, int]

    @classmethod
    def between(cls, sample: Any, blank: Any) -> "Paint | None":
        """Returns the area where the images of `sample` and `blank` differ, or None if it cannot be found.

        If `blank` is `sample` itself, the median colour is taken as the background, which is only a guess.
        """
        images: Any = [each.get("image") if isinstance(each, Mapping) else None for each in (sample, blank)]
        if not all(isinstance(each, torch.Tensor) and each.dim() == 3 for each in images):
            return None
        if images[0].shape != images[1].shape or len(images[0]) > _MOST_CHANNELS:
            return None
        height, width = images[0].shape[1:]
        stride = 1 + max(height, width) // _SAMPLES_A_SIDE
        painted, bare = (each.detach()[:3, ::stride, ::stride].float().numpy() for each in images)
        if blank is sample:
            bare = np.broadcast_to(np.median(bare[:, ::8, ::8], axis=(1, 2), keepdims=True), bare.shape)
        difference = np.abs(painted - bare)
        strength = difference.sum(axis=0)
        mask = strength > strength.max() / 2
        if mask.sum() < _FEWEST_SAMPLES:
            return None
        return cls(mask, stride, difference[:, mask].mean(axis=1), float(bare[:, mask].mean()), (width, height))

    def rectangle(self) -> Floats | None:
        """Returns the XYXY extent of the paint, or None unless it is one small shape with no hole.

        Equalising or solarising can change the background too, which would then be mistaken for paint.
        """
        box, edges = _extent(self.mask), (self.mask[:, 1:] != self.mask[:, :-1]).sum(axis=1)
        if box is None or self.mask.mean() > _MOST_COVER or (edges > 2).sum() > _MOST_BROKEN_ROWS * (box[3] - box[1]):
            return None
        return box * self.stride if (box[2:] - box[:2]).min() >= _FEWEST_A_SIDE else None

    def is_plainly_tiled(self) -> bool:
        """True if the paint is small tiles that cover about a quarter of the image, as in the original painting.

        Padding, or mixing in another image, would change that share.
        """
        return bool(0.19 < self.mask.mean() < 0.3 and self._side() < min(self.size) / 4)

    def look(self, tile: int) -> Look | None:
        """Returns the channel order, scale and pixel range that a tiled painting shows. `tile` is the original side."""
        if self.mask.mean() > _MOST_TILED:
            return None
        gain = self.colour.mean() / (np.mean(PAINT) - np.mean(GROUND))
        return Look(self._order(), self._side() / tile, float(gain), self.ground < 0)

    def _side(self) -> float:
        """Returns the side of a tile in pixels, estimated as the painted area over a quarter of its perimeter."""
        outline = (self.mask[1:] != self.mask[:-1]).sum() + (self.mask[:, 1:] != self.mask[:, :-1]).sum()
        return float(4 * self.mask.sum() / max(outline, 1) * self.stride)

    def _order(self) -> str | None:
        """Returns "RGB" or "BGR" from the paint's colour, or None for grey or another colour space."""
        if len(self.colour) < 3 or max(self.colour[[0, 2]]) < 1.5 * min(self.colour[[0, 2]]):
            return None
        first, green, last = self.colour
        is_between = 0.2 < (green - last) / (first - last) < 0.8  # not so in HSV, Lab or YUV
        return None if not is_between else "RGB" if first > last else "BGR"


def labels_in(sample: Any) -> dict[str, list[Floats]]:
    """Returns the XYXY extent of each label in a mapped sample, by kind: boxes, masks, keypoints or semantic labels."""
    instances, semantic = (sample.get(key) if isinstance(sample, Mapping) else None for key in ("instances", "sem_seg"))
    fields = instances.get_fields() if isinstance(instances, Instances) else {}
    extents = {
        "boxes": _boxes(fields.get("gt_boxes")),
        "masks": _masks(fields.get("gt_masks")),
        "keypoints": _keypoints(fields.get("gt_keypoints")),
        "semantic labels": _masks((semantic == PAINTED_LABEL)[None]) if isinstance(semantic, torch.Tensor) else [],
    }
    # Drop a kind if any of its extents is unknown, since that one may be the painted object.
    return {kind: each for kind, each in extents.items() if each and not any(box is None for box in each)}


def _boxes(boxes: Any) -> list[Any]:
    if not isinstance(boxes, RotatedBoxes):
        return list(boxes.tensor.double().numpy()) if isinstance(boxes, Boxes) else []
    x, y, width, height, degrees = boxes.tensor.double().numpy().T
    cos, sin = np.abs(np.cos(np.radians(degrees))), np.abs(np.sin(np.radians(degrees)))
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return list(np.column_stack([x - across, y - down, x + across, y + down]))


def _masks(masks: Any) -> list[Any]:
    if isinstance(masks, PolygonMasks):
        return list(masks.get_bounding_boxes().tensor.double().numpy())
    masks = getattr(masks, "tensor", masks)
    return (
        [_extent(each) for each in masks.bool().numpy()] if isinstance(masks, torch.Tensor) and masks.dim() == 3 else []
    )


def _keypoints(keypoints: Any) -> list[Any]:
    """Returns the extent of each object's keypoints. They were put on the corners, so it needs four, all visible."""
    points = getattr(keypoints, "tensor", keypoints)
    if not isinstance(points, torch.Tensor) or points.dim() != 3 or points.shape[1] < 4 or points.shape[2] != 3:
        return []
    return [
        np.concatenate([each[:, :2].min(axis=0), each[:, :2].max(axis=0)]) if each[:, 2].all() else None
        for each in points.double().numpy()
    ]


def _extent(mask: Mask) -> Floats | None:
    """Returns the XYXY extent of `mask`, or None if it is empty, has gaps, or fills too little of that extent."""
    columns, rows = np.flatnonzero(mask.any(axis=0)), np.flatnonzero(mask.any(axis=1))
    if not len(rows):
        return None
    box = np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], dtype=float)
    is_one_piece = len(columns) == box[2] - box[0] and len(rows) == box[3] - box[1]
    return box if is_one_piece and np.count_nonzero(mask) >= _LEAST_FILL * len(columns) * len(rows) else None
