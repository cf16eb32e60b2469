"""One image's boxes and labels, in the same terms for every framework."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from d2_ddp_guard.data import Floats, geometry

_COLUMNS = {"xyxy": 4, "xyxy_inclusive": 4, "xywh": 4, "cxcywh": 4, "cxcywha": 5, "3d": 6, "unknown": 4}
_READ_BACK = ("boxes", "labels", "ignored", "image_id")


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """What a `ground_truth` function returns for each image or scene. Arrays may be tensors on any device.

    Args:
        boxes: one row for each object.
        labels: from 0 to `num_classes - 1`. Label -1 stands for an object that the model ignores.
        box_format: "xyxy", "xywh", "cxcywh", "cxcywha" (rotated), "xyxy_inclusive" (a side is x1 - x0 + 1),
            "3d" (x, y, z, three sizes, then a yaw; later columns are not read) or "unknown" (only to be finite).
        image_size: height and width, in the units of the boxes. Without it, bounds are not checked.
        ignored: true for the rows that are not trained on, such as padding.
        image: the model's input for this image, channels first.
    """

    boxes: Any
    labels: Any = None
    box_format: str = "xyxy"
    image_size: Sequence[float] | None = None
    file_name: Any = None
    image_id: Any = None
    ignored: Any = None
    image: Any = None

    def __post_init__(self) -> None:
        if self.box_format not in _COLUMNS:
            raise ValueError(f"box_format is {self.box_format!r}; it takes {', '.join(map(repr, _COLUMNS))}")

    @property
    def corners(self) -> Floats:
        """XYXY, once on the host. A rotated box is taken unrotated, and a 3D box is seen from above."""
        if self.box_format == "3d":
            return geometry.AS_CENTRED.to_corners(self.boxes[:, [0, 1, 3, 4]])
        if self.box_format.startswith("cxcywh"):
            return geometry.AS_CENTRED.to_corners(self.boxes[:, :4])
        if self.box_format == "xywh":
            return geometry.AS_XYWH.to_corners(self.boxes)
        return np.asarray(self.boxes + np.array([0, 0, 1, 1]) if self.box_format == "xyxy_inclusive" else self.boxes)

    def only(self, rows: Any) -> "GroundTruth":
        columns = {name: getattr(self, name) for name in ("boxes", "labels", "ignored")}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})


def on_host(truths: Sequence[GroundTruth]) -> list[GroundTruth]:
    """`truths` with NumPy arrays of their own. Whatever lies on one device comes back in one copy."""
    fields = [{name: getattr(truth, name) for name in _READ_BACK} for truth in truths]
    by_device: dict[torch.device, list[tuple[dict[str, Any], str]]] = {}
    for values in fields:
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                by_device.setdefault(value.device, []).append((values, name))
    for device, places in by_device.items():
        exact = torch.float32 if device.type == "mps" else torch.float64
        tensors = [values[name].detach().as_subclass(torch.Tensor) for values, name in places]
        flat = torch.cat([tensor.reshape(-1).to(exact) for tensor in tensors]).cpu().numpy()
        start = 0
        for (values, name), tensor in zip(places, tensors, strict=True):
            values[name] = flat[start : start + tensor.numel()].reshape(tensor.shape)
            start += tensor.numel()
    return [replace(truth, **_tidy(truth.box_format, **values)) for truth, values in zip(truths, fields, strict=True)]


def _tidy(box_format: str, boxes: Any, labels: Any, ignored: Any, image_id: Any) -> dict[str, Any]:
    boxes, columns = np.array(boxes, dtype=float), _COLUMNS[box_format]
    if not boxes.size:
        boxes = boxes.reshape(0, columns)
    if boxes.ndim != 2 or boxes.shape[1] < columns or (boxes.shape[1] > columns and box_format != "3d"):
        raise ValueError(f'"{box_format}" boxes need the shape (objects, {columns}), not {boxes.shape}')
    if isinstance(image_id, np.ndarray):
        image_id = int(image_id.item()) if image_id.size == 1 and image_id.dtype.kind in "iuf" else image_id.tolist()
    return {
        "boxes": boxes,
        "labels": _column("labels", labels, float, len(boxes)),
        "ignored": _column("ignored", ignored, bool, len(boxes)),
        "image_id": image_id,
    }


def _column(name: str, values: Any, kind: type, count: int) -> Any:
    if values is None:
        return None
    column: np.ndarray = np.array(values, dtype=kind).reshape(-1)
    if len(column) != count:
        raise ValueError(f"{name} has {len(column)} values for {count} boxes")
    return column
