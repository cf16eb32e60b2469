"""Checks on device tensors. They wait until the step is computed, and share one read-back."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.step.rules.losses import check_losses

Judge = Callable[[list[float]], list[Finding]]
BoxCheck = Callable[[list[NDArray[Any]]], list[Finding]]


class Probes:
    def __init__(self) -> None:
        self._pending: list[tuple[list[torch.Tensor], Judge]] = []

    def add(self, scalars: list[torch.Tensor], judge: Judge) -> None:
        self._pending.append((scalars, judge))

    def add_losses(self, losses: Mapping[str, Any], receive: Callable[[dict[str, float]], None]) -> None:
        def judge(values: list[float]) -> list[Finding]:
            named = dict(zip(losses, values, strict=True))
            receive(named)
            return check_losses(named)

        self.add([_scalar(loss) for loss in losses.values()], judge)

    def add_finding(self, finding: Finding) -> None:
        """What is known already, but is to be judged with the rest of the step."""
        self.add([], lambda _: [finding])

    def add_boxes(self, groups: Sequence[torch.Tensor], check: BoxCheck) -> None:
        """The boxes come to the host, for `check`, only if some side is not a positive number."""
        boxes = torch.cat(tuple(groups)).detach().float() if groups else torch.empty(0)
        if not len(boxes):
            return
        if boxes.shape[1] == 5:
            sides = boxes[:, 2:4] + 0 * boxes.sum(dim=1, keepdim=True)
        else:
            starts, ends = boxes.chunk(2, dim=1)
            sides = ends - starts

        def judge(extremes: list[float]) -> list[Finding]:
            if extremes[0] > 0 and math.isfinite(extremes[1]):
                return []
            return check([group.detach().float().cpu().numpy() for group in groups])

        self.add(list(torch.aminmax(sides)), judge)

    def read(self) -> list[Finding]:
        """The findings of all pending probes, in the order in which they were added."""
        pending, self._pending = self._pending, []
        values = iter(_read_back([scalar for scalars, _ in pending for scalar in scalars]))
        return [finding for scalars, judge in pending for finding in judge([next(values) for _ in scalars])]


def _scalar(loss: Any) -> torch.Tensor:
    if isinstance(loss, (list, tuple)):
        loss = sum(_scalar(term) for term in loss)
    if not isinstance(loss, torch.Tensor):
        return torch.tensor(float(loss), device="cpu")
    return loss.detach().float().sum() if loss.dim() or loss.dtype is not torch.float32 else loss


@torch.no_grad()
def _read_back(scalars: list[torch.Tensor]) -> list[float]:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for scalar in scalars:
        by_device.setdefault(scalar.device, []).append(scalar)
    values = {device: iter(torch.stack(group).tolist()) for device, group in by_device.items()}
    return [next(values[scalar.device]) for scalar in scalars]
