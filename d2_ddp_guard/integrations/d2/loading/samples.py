"""The ground truth in a mapped sample, read while it is still on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.structures import Boxes, Instances, RotatedBoxes

from d2_ddp_guard.data import Fault, Head, Mask, Table
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.ground_truth import GroundTruth, check_truth, table_of

NAME = "a mapped sample"


def batch_in(call: Call) -> Sequence[Mapping[str, Any]]:
    """Empty unless the model gets a list of dicts."""
    batch = call.arguments[0] if call.arguments else None
    return batch if isinstance(batch, (list, tuple)) and all(isinstance(each, Mapping) for each in batch) else ()


def instances_in(sample: Any) -> Instances | None:
    """None unless `sample` holds boxes in detectron2's standard form."""
    instances = sample.get("instances") if isinstance(sample, Mapping) else None
    has_boxes = isinstance(instances, Instances) and instances.has("gt_boxes")
    return instances if has_boxes and isinstance(instances.gt_boxes, Boxes) else None  # type: ignore[union-attr]


def truth_of(sample: Mapping[str, Any], instances: Instances | None) -> GroundTruth:
    named: dict[str, Any] = {key: sample.get(key) for key in ("file_name", "image_id", "image")}
    if instances is None:
        return GroundTruth(np.zeros((0, 4)), **named)
    boxes = instances.gt_boxes.tensor.detach().float().cpu().numpy()
    classes: Any = instances.gt_classes if instances.has("gt_classes") else None
    classes = np.asarray(classes.detach().cpu() if hasattr(classes, "detach") else classes)
    return GroundTruth(
        boxes,
        classes.astype(float) if classes.shape == (len(boxes),) else None,
        "cxcywha" if isinstance(instances.gt_boxes, RotatedBoxes) else "xyxy",
        instances.image_size,
        **named,
    )


def sample_table(sample: Mapping[str, Any], instances: Instances) -> Table:
    return table_of([truth_of(sample, instances)], NAME)


def check_sample(sample: Any, head: Head | None) -> list[Fault]:
    instances = instances_in(sample)
    return [] if instances is None else check_truth(truth_of(sample, instances), head, NAME)


def with_only(sample: Mapping[str, Any], keep: Mask) -> Mapping[str, Any]:
    if keep.all():
        return sample
    instances = sample["instances"]
    return {**sample, "instances": instances[instances.gt_boxes.tensor.new_tensor(keep).bool()]}
