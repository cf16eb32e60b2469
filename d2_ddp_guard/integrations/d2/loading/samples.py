"""Reads the ground truth in a mapped sample, while it is still on the CPU."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from d2_ddp_guard.data import Fault, Head, Mask
from d2_ddp_guard.step.batch_readers import read_detectron2
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.ground_truth import GroundTruth, check_truth

NAME = "a mapped sample"
_DICTS = dict, Mapping  # the first is much quicker to test for


def batch_in(call: Call) -> Sequence[Mapping[str, Any]]:
    """Returns the samples of a call, or nothing unless the model gets a list of dicts."""
    batch = call.arguments[0] if call.arguments else None
    return batch if isinstance(batch, (list, tuple)) and all(map(isinstance, batch, repeat(_DICTS))) else ()


def instances_in(sample: Any) -> Instances | None:
    """Returns the sample's Instances, or None unless they hold boxes in detectron2's standard form."""
    instances = sample.get("instances") if isinstance(sample, _DICTS) else None
    has_boxes = isinstance(instances, Instances) and isinstance(instances.get_fields().get("gt_boxes"), Boxes)
    return instances if has_boxes else None


def truth_of(sample: Mapping[str, Any], instances: Instances | None) -> GroundTruth:
    """Returns a sample's ground truth on the host. Its boxes may share the sample's memory, which spares a copy."""
    return read_detectron2(sample, instances, _as_arrays)


def _as_arrays(boxes: torch.Tensor, labels: Any) -> tuple[np.ndarray, np.ndarray | None]:
    corners = (boxes if boxes.dtype is torch.float32 else boxes.float()).numpy(force=True)
    classes = labels.numpy(force=True) if isinstance(labels, torch.Tensor) else np.asarray(labels)
    return corners, classes.astype(float) if classes.shape == (len(corners),) else None


def mask_extents(instances: Any, most: int | None = None) -> np.ndarray:
    """Returns the XYXY extent of each object's mask, or NaN where it has none or comes after the first `most`."""
    extents = np.full((len(instances), 4), np.nan)
    if hasattr(instances.get_fields().get("gt_masks"), "get_bounding_boxes"):
        extents[:most] = instances.gt_masks[:most].get_bounding_boxes().tensor.cpu().numpy()
    return extents


def check_sample(sample: Any, head: Head | None) -> list[Fault]:
    instances = instances_in(sample)
    return [] if instances is None else check_truth(truth_of(sample, instances), head, NAME)


def with_only(sample: Mapping[str, Any], keep: Mask) -> Mapping[str, Any]:
    """Returns a sample with only the objects in `keep`, and leaves the given one unchanged."""
    return sample if keep.all() else {**sample, "instances": sample["instances"][torch.from_numpy(keep)]}
