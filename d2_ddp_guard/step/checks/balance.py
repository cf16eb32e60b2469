"""Times each rank's own part of a step, and periodically compares the ranks' speed and memory use."""

import sys
from collections import deque
from typing import Any

import numpy as np
import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.rules.balance import RankWorkload, check_memory, check_speed
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.state import RunState, StepState

_WINDOW = 40
_COMPARED_AFTER = frozenset({10, 20, 50, 200, 1_000, 10_000, 100_000})


class BalanceCheck(Check):
    """Notes a rank that is steadily slower than the others, or uses much more memory."""

    label = "the balance between ranks"

    def __init__(self) -> None:
        self._steps: deque[tuple[float, float, float]] = deque(maxlen=_WINDOW)
        self._count, self._device = 0, torch.device("cpu")
        self._checks = [check_speed, check_memory]

    def on_start(self, run: RunState) -> None:
        self._device = run.model.device

    def settle(self, step: StepState, tally: list[int]) -> list[Finding]:
        """Records this step's times, and compares the ranks at fixed step counts. Each imbalance is noted once."""
        comm, self._count = step.run.comm, self._count + 1
        self._steps.append((*step.seconds, step.pixels))
        self._device = step.run.model.device
        if self._count not in _COMPARED_AFTER or comm.size == 1:
            return []
        results = comm.gather_broadcast(vars(self.load()), self._judge)
        self._checks = [check for check, findings in zip(self._checks, results, strict=True) if not findings]
        return [finding for findings in results for finding in findings]

    def _judge(self, told: dict[int, Any]) -> list[list[Finding]]:
        loads = {rank: RankWorkload(**load) for rank, load in told.items()}
        return [check(loads) for check in self._checks]

    def load(self) -> RankWorkload:
        """Returns this rank's median times over its recent steps, and its peak memory."""
        steps = np.array(list(self._steps) or [(0.0, 0.0, 0.0)])
        data, compute, work = np.median(steps, axis=0).tolist()
        quartiles = np.quantile(steps[:, :2].sum(axis=1), [0.25, 0.75]).tolist()
        return RankWorkload(data, compute, quartiles, _peak_memory(self._device), work)


def _peak_memory(device: torch.device) -> int:
    """Returns the peak bytes allocated on a GPU, or else the process's peak resident size. 0 on a Windows CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
