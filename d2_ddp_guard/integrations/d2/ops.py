"""Tries detectron2's compiled operators, which break when torch or CUDA changes under them."""

from collections.abc import Callable

import torch
from detectron2 import layers
from detectron2.structures import RotatedBoxes, pairwise_iou_rotated

from d2_ddp_guard.core import first_line


def try_compiled_ops(device: str) -> dict[str, str | None]:
    """Runs each operator on `device`, and maps its name to what went wrong, or to None if its result was right."""
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 4], [5, 5, 8, 8]], device=device)
    rotated = torch.tensor([[4.0, 4, 4, 4, 0], [4, 4, 4, 2, 90]], device=device)
    scores, ones = torch.tensor([0.9, 0.8, 0.7], device=device), torch.ones(1, 1, 8, 8, device=device)

    def pooled(layer: torch.nn.Module, box: torch.Tensor) -> float:
        return float(layer(ones, torch.cat([box.new_zeros(1), box])[None]).mean())

    trials: dict[str, tuple[Callable[[], float], float]] = {
        "NMS": (lambda: len(layers.nms(boxes, scores, 0.5)), 2),
        "ROIAlign": (lambda: pooled(layers.ROIAlign(2, 1.0, 2), boxes[0]), 1),
        "rotated ROIAlign": (lambda: pooled(layers.ROIAlignRotated((2, 2), 1.0, 2), rotated[0]), 1),
        "rotated IoU": (lambda: float(pairwise_iou_rotated(RotatedBoxes(rotated), RotatedBoxes(rotated))[0, 1]), 0.5),
    }
    faults: dict[str, str | None] = {}
    for name, (trial, expected) in trials.items():
        try:
            faults[name] = None if abs((result := trial()) - expected) < 1e-3 else f"gave {result}, not {expected}"
        except Exception as error:
            faults[name] = first_line(error)
    return faults
