"""Queues checks on device tensors until the step is computed, so that they share one read-back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from d2_ddp_guard.core import Finding

Judge = Callable[[list[float]], list[Finding]]
Suspect = tuple[Any, Callable[[], list[Finding]]]
BoxCheck = Callable[[list[Any]], list[Finding]]


class Probe(NamedTuple):
    """Pairs the tensors to read back with the function that judges their values."""

    owner: Any
    tensors: list[torch.Tensor]
    judge: Judge


class Probes:
    """Collects the probes of one step."""

    def __init__(self) -> None:
        self.owner: Any = None
        """The check that is running, which is the one to drop if its probe breaks."""
        self._pending: list[Probe] = []
        self._suspects: list[Suspect] = []

    def add(self, tensors: list[torch.Tensor], judge: Judge) -> None:
        """Queues scalars, or tensors of a few numbers.

        `judge` gets all their values in one list, after the read-back.
        """
        self._pending.append(Probe(self.owner, tensors, judge))

    def add_suspect(self, look: Callable[[], list[Finding]]) -> None:
        """Queues `look`, which runs only if the step crashes or has another finding, and so may read from a device."""
        self._suspects.append((self.owner, look))

    def add_finding(self, finding: Finding) -> None:
        """Queues a finding that is known already, so that it is judged with the rest of the step."""
        self.add([], lambda _: [finding])

    def add_boxes(self, groups: Sequence[torch.Tensor], check: BoxCheck) -> None:
        """Reduces XYXY or rotated boxes to a few numbers on their device, with three kernels.

        The boxes themselves come to the host, for `check`, only if one is not finite or has no positive area.
        """
        boxes = torch.cat(tuple(groups)) if groups else torch.empty(0)
        if not boxes.numel():
            return
        if boxes.requires_grad or boxes.dtype is not torch.float32:  # even an operation that does nothing takes 10 µs
            boxes = boxes.detach().float()
        if boxes.shape[1] == 5:
            extremes = [boxes[:, 2:4].amin(), *torch.aminmax(boxes)]
        else:
            starts, ends = boxes.chunk(2, dim=1)
            extremes = list(torch.aminmax(ends - starts))

        def judge(values: list[float]) -> list[Finding]:
            shortest_side = values[0]
            are_sound = shortest_side > 0 and all(map(math.isfinite, values))
            return [] if are_sound else check_on_host(groups, check)

        self.add(extremes, judge)

    def take(self) -> tuple[list[Probe], list[Suspect]]:
        """Returns the queued probes and suspects, and empties both queues."""
        taken, self._pending, self._suspects = (self._pending, self._suspects), [], []
        return taken


def check_on_host(groups: Sequence[torch.Tensor], check: BoxCheck) -> list[Finding]:
    """Copies each group of boxes to the host, and checks them there."""
    return check([group.detach().float().cpu().numpy() for group in groups])
