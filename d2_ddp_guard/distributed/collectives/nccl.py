"""Whether NCCL has a collective that has not ended. Its rank then waits at the next read, in anyone's code."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import threads

# NCCL's own watchdog takes a tenth of a second or two to see that one has ended.
_CERTAIN_AFTER = 0.5


class PendingCollectives:
    """torch offers only a wait for them, so a thread waits. A stream could not tell them from a long kernel, and
    asking one from here would spoil the capture of a CUDA graph."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        """The model's."""
        self.timeout = math.inf
        """After which NCCL ends this process, for the group that is waited for."""
        self._is_waiting: Callable[[], bool] = bool
        self._since = 0.0

    def exist(self) -> bool:
        """To be asked again and again: the first answer is no."""
        if self._is_waiting():
            return time.monotonic() - self._since >= _CERTAIN_AFTER
        if torch_private.nccl_groups():
            self._is_waiting, self._since = threads.start_thread("nccl", self._wait).is_alive, time.monotonic()
        return False

    def _wait(self) -> None:
        never_aborts = "0" in map(os.environ.get, ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"))
        with suppress(RuntimeError):  # the group or the device has gone
            for group in torch_private.nccl_groups():
                self.timeout = math.inf if never_aborts else torch_private.nccl_timeout(group)
                torch_private.wait_for_collectives(group, self.device)
