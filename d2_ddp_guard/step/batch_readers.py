"""Reads one image's ground truth from a sample of detectron2 or MMDetection, and imports neither.

Each framework's adapter reads through these functions, and so does that of a plain loop. They leave the fields as they
are stored, on any device, and the caller decides what a missing one means.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from d2_ddp_guard.step.ground_truth import GroundTruth

Convert = Callable[[Any, Any], tuple[Any, Any]]
"""Takes boxes and labels as they are stored, and returns what is to stand for them."""
FORMAT_BY_WIDTH = {4: "xyxy", 5: "cxcywha"}
INDEX_KEY = re.compile(r"(?i)(batch|image|img|im)_?(idx|idxs|ind|inds|index|indices)")
"""Matches the key under which a flat batch says to which image each object belongs."""


def read_detectron2(sample: Mapping[str, Any], instances: Any, convert: Convert | None = None) -> GroundTruth:
    """Returns the ground truth of a mapped sample. `instances` has `gt_boxes`, or is None for an image with none."""
    file_name, image_id, image = sample.get("file_name"), sample.get("image_id"), sample.get("image")
    if instances is None:
        return GroundTruth(np.zeros((0, 4)), file_name=file_name, image_id=image_id, image=image)
    boxes, labels = instances.gt_boxes.tensor, getattr(instances, "gt_classes", None)
    if convert:
        boxes, labels = convert(boxes, labels)
    size, masks = instances.image_size, getattr(instances, "gt_masks", None)
    return GroundTruth(boxes, labels, _format_of(boxes), size, file_name, image_id, image=image, masks=masks)


def read_mmdetection(sample: Any, image: Any) -> GroundTruth:
    """Returns the ground truth of a DetDataSample. Its boxes and labels are None where it has none."""
    objects = getattr(sample, "gt_instances", None)
    boxes = getattr(objects, "bboxes", None)
    labels = getattr(objects, "labels", None)
    masks = getattr(objects, "masks", None)
    return read_boxes(getattr(boxes, "tensor", boxes), labels, image, getattr(sample, "img_path", None), masks)


def read_boxes(boxes: Any, labels: Any, image: Any, file_name: Any, masks: Any = None) -> GroundTruth:
    """Returns the ground truth for MMDetection's boxes, which are upright with four columns and rotated with five."""
    return GroundTruth(boxes, labels, _format_of(boxes), size_of(image), file_name, image=image, masks=masks)


def size_of(image: Any) -> tuple[int, ...] | None:
    """Returns the height and width of an image tensor with its channels first."""
    return tuple(image.shape[-2:]) if isinstance(image, torch.Tensor) else None


def _format_of(boxes: Any) -> str:
    shape = getattr(boxes, "shape", ())
    return FORMAT_BY_WIDTH.get(shape[-1], "xyxy") if shape else "xyxy"
