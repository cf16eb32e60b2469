"""Detects NCCL collectives that have been enqueued but have not finished.

NCCL calls return at once, so a rank with such a collective blocks at its next read from the GPU, in any code.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import threads

# Seconds. NCCL's own watchdog takes 0.1 to 0.2 s to notice that a collective has finished.
_CERTAIN_AFTER = 0.5


class PendingCollectives:
    """Reports whether NCCL collectives are pending, by waiting for them on a helper thread.

    torch offers only a blocking wait for them. Querying a CUDA stream could not distinguish them from a long kernel,
    and doing so from this thread would break the capture of a CUDA graph.
    """

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        """The device that the model is on."""
        self.timeout = math.inf
        """Seconds after which NCCL aborts this process, for the process group that is being waited for."""
        self._is_waiting: Callable[[], bool] = bool
        self._since = 0.0

    def exist(self) -> bool:
        """True if the helper thread has been waiting for a collective for at least `_CERTAIN_AFTER` seconds.

        Poll it repeatedly: the first call only starts the thread, and returns False.
        """
        if self._is_waiting():
            return time.monotonic() - self._since >= _CERTAIN_AFTER
        if torch_private.nccl_groups():
            self._is_waiting, self._since = threads.start_thread("nccl", self._wait).is_alive, time.monotonic()
        return False

    def _wait(self) -> None:
        """Waits for the pending collectives of each NCCL process group in turn. Runs on the helper thread."""
        never_aborts = "0" in map(os.environ.get, ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"))
        with suppress(RuntimeError):  # the process group was destroyed, or the device has failed
            for group in torch_private.nccl_groups():
                self.timeout = math.inf if never_aborts else torch_private.nccl_timeout(group)
                torch_private.wait_for_collectives(group, self.device)
