"""The ground truth in a mapped sample, read while it is still on the CPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from detectron2.structures import Boxes, Instances, RotatedBoxes

from d2_ddp_guard.data.checks import find_faults
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.data.geometry import ROUNDING_PIXELS, XYWHA, XYXY
from d2_ddp_guard.data.rules.boxes import BOX_DEGENERATE, BOX_OUTSIDE_IMAGE
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.data.table import Table


def instances_in(sample: Any) -> Instances | None:
    """None unless `sample` holds boxes in detectron2's standard form."""
    instances = sample.get("instances") if isinstance(sample, Mapping) else None
    has_boxes = isinstance(instances, Instances) and instances.has("gt_boxes")
    return instances if has_boxes and isinstance(instances.gt_boxes, Boxes) else None  # type: ignore[union-attr]


def sample_table(sample: Mapping[str, Any], instances: Instances) -> Table:
    boxes, classes = _columns(instances)
    count = len(boxes)
    return Table(
        name="a mapped sample",
        kind="sample",
        file_names=[sample.get("file_name")],
        image_ids=[sample.get("image_id")],
        sizes=np.array([[float(side) for side in reversed(instances.image_size)]]),
        image=np.zeros(count, dtype=np.int64),
        position=np.arange(count),
        boxes=np.where(np.isfinite(boxes[:, 4:]).all(axis=1, keepdims=True), boxes[:, :4], np.nan).astype(float),
        modes=np.full(count, XYWHA if isinstance(instances.gt_boxes, RotatedBoxes) else XYXY),
        categories=classes.astype(float),
        crowd=np.zeros(count, dtype=bool),
    )


def check_sample(sample: Any, head: Head | None) -> list[Fault]:
    instances = instances_in(sample)
    if instances is None or _plainly_sound(instances, head):
        return []
    faults = find_faults(sample_table(sample, instances), head)
    # Without a known head, any number may be a class.
    return [fault for fault in faults if head is not None or fault.finding.rule.startswith(("box", "bbox"))]


def is_unsafe(fault: Fault, familiar_model: bool = True) -> bool:
    """Whether the model would crash on these objects, give NaN, or train them as background."""
    return fault.finding.rule != BOX_OUTSIDE_IMAGE.id and (familiar_model or fault.finding.rule != BOX_DEGENERATE.id)


def without_objects(sample: Mapping[str, Any], faults: Sequence[Fault]) -> dict[str, Any]:
    keep = ~np.any([fault.rows for fault in faults], axis=0)
    instances = sample["instances"]
    return {**sample, "instances": instances[instances.gt_boxes.tensor.new_tensor(keep).bool()]}


def _columns(instances: Instances) -> tuple[Any, Any]:
    boxes = instances.gt_boxes.tensor.detach().float().cpu().numpy()
    classes: Any = instances.gt_classes if instances.has("gt_classes") else None
    classes = np.asarray(classes.detach().cpu() if hasattr(classes, "detach") else classes)
    return boxes, classes if classes.shape == (len(boxes),) else np.zeros(len(boxes))


def _plainly_sound(instances: Instances, head: Head | None) -> bool:
    """A few array operations that clear nearly every sample. The rules decide about the rest."""
    boxes, classes = _columns(instances)
    if not len(boxes):
        return True
    if boxes.shape[1] != 4 or (
        head and not (classes.dtype.kind in "iu" and 0 <= classes.min() <= classes.max() < head.count)
    ):
        return False
    starts, ends = boxes[:, :2], boxes[:, 2:]
    size = np.array([float(side) for side in reversed(instances.image_size)])
    return bool(((starts >= 0) & (starts < ends) & (starts < size) & (ends <= size + ROUNDING_PIXELS)).all())
