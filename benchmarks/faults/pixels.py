"""Reads the truth from an image's pixels, so that it holds after any flip, crop or resize.

Each shape has a colour of its own on a grey ground.
"""

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou

NAME_OF_CHANNEL = ("triangle", "square", "disc")
"""In BGR order."""

_SAME_BOX_IOU = 0.7
_LEAST_COLOUR = 50
_LEAST_PIXELS = 12


def channel_map(image: np.ndarray) -> np.ndarray:
    """For a BGR image with its channels first: 0 on the ground, and elsewhere the strongest channel plus one."""
    return np.where(image.max(axis=0) - image.min(axis=0) > _LEAST_COLOUR, image.argmax(axis=0) + 1, 0)


def objects_in(image: np.ndarray) -> tuple[Boxes, list[str]]:
    channels, boxes, names = channel_map(image), [], []
    for channel, name in enumerate(NAME_OF_CHANNEL, 1):
        for x, y, width, height, area in cv2.connectedComponentsWithStats((channels == channel).astype("u1"))[2][1:]:
            if area >= _LEAST_PIXELS:
                boxes.append([x, y, x + width, y + height])
                names.append(name)
    return Boxes(torch.tensor(boxes, dtype=torch.float32)), names


def compare(image: np.ndarray, truth: Instances, class_names: list[str]) -> tuple[Boxes, int, int]:
    """The whole objects in `image`, how many of them `truth` gets wrong, and how many of its boxes are on nothing."""
    seen, names = objects_in(image)
    given = Boxes(truth.gt_boxes.tensor.nan_to_num(-1, -1, -1))
    matches = pairwise_iou(seen, given) >= _SAME_BOX_IOU
    stray = ~matches.any(dim=0) & _is_whole(given, image) & (truth.gt_classes >= 0)
    if truth.has("gt_masks") and len(truth):
        matches &= pairwise_iou(seen, truth.gt_masks.get_bounding_boxes()) >= _SAME_BOX_IOU
    labels = [dict(enumerate(class_names)).get(number) for number in truth.gt_classes.tolist()]
    is_right = [
        any(match and label == name for match, label in zip(row, labels, strict=True))
        for row, name in zip(matches.tolist(), names, strict=True)
    ]
    whole = _is_whole(seen, image)
    return seen[whole], int((whole & ~torch.tensor(is_right, dtype=torch.bool)).sum()), int(stray.sum())


def _is_whole(boxes: Boxes, image: np.ndarray) -> torch.Tensor:
    """A crop leaves a box looser than what remains of its object."""
    corners, (_, height, width) = boxes.tensor, image.shape
    return torch.as_tensor((corners[:, :2] > 0).all(dim=1) & (corners[:, 2] < width) & (corners[:, 3] < height))
