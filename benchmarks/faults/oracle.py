"""Puts perfect predictions ahead of the model's own, so that a score under 100 is the evaluation's fault."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from detectron2.structures.masks import polygons_to_bitmask

_OWN_PREDICTIONS_KEPT = 3


class Oracle:
    """A forward hook. `coco` is the test set before any fault was planted in it."""

    def __init__(self, coco: dict[str, Any], class_names: list[str], most_detections: int) -> None:
        self._most_detections = most_detections
        self._objects = {
            Path(image["file_name"]).stem: [each for each in coco["annotations"] if each["image_id"] == image["id"]]
            for image in coco["images"]
        }
        self._class_of = {each["id"]: class_names.index(each["name"]) for each in coco["categories"]}

    def __call__(self, model: torch.nn.Module, arguments: tuple[Any, ...], outputs: Any) -> None:
        for sample, output in zip(arguments[0], outputs, strict=True) if not model.training else ():
            if "instances" in output:
                own = output["instances"][:_OWN_PREDICTIONS_KEPT]
                own.scores = own.scores.nan_to_num().clamp(max=0.5)
                perfect = self._perfect(self._objects[Path(sample["file_name"]).stem], own)
                output["instances"] = Instances.cat([perfect, own])[: self._most_detections]

    def _perfect(self, objects: list[dict[str, Any]], own: Instances) -> Instances:
        boxes = torch.tensor([each["bbox"] for each in objects], dtype=torch.float32)
        boxes[:, 2:] += boxes[:, :2]
        perfect = Instances(own.image_size, pred_boxes=Boxes(boxes), scores=torch.ones(len(objects)))
        perfect.pred_classes = torch.tensor([self._class_of[each["category_id"]] for each in objects])
        if own.has("pred_masks"):
            masks = [polygons_to_bitmask(each["segmentation"], *own.image_size) for each in objects]
            perfect.pred_masks = torch.from_numpy(np.stack(masks)).to(own.pred_masks.dtype)
        for name, values in own.get_fields().items():
            if not perfect.has(name):  # keypoints, whose score is not read
                perfect.set(name, values.new_ones(len(objects), *values.shape[1:]))
        return perfect
