"""How a rank's process ends after a stop: the cause is printed last, and once for each terminal."""

import gc
import io
import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from d2_ddp_guard.core import headline, terminal
from d2_ddp_guard.dist import process
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.stop import StopCause

GRACE = 3.0
"""Seconds that a main thread may stay blocked after a stop, before the watchdog ends the process under it."""

tell_launcher: Callable[[StopCause], None] | None = None
"""Set in ranks whose parent process prints for all of them."""


class Exit:
    def __init__(self, comm: Comm) -> None:
        self._comm = comm
        self._once = threading.Lock()
        self._has_spoken_early = False

    def after_unwinding(self, cause: StopCause) -> NoReturn:
        """On the main thread, once the stop's exception has reached the top."""
        process.run_exit_handlers()
        for candidate in gc.get_objects():
            if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with suppress(OSError, ValueError):
                    candidate.flush()
        self.now(cause)

    def speak_early(self, cause: StopCause) -> None:
        """For a rank that is left to finish its work. A launcher may end it before it does."""
        if cause.findings and not self._has_spoken_early and self._speaker(cause) == self._comm.rank:
            self._has_spoken_early = True
            if not tell_launcher:
                terminal.show(cause.findings)
            terminal.say(f"the job has stopped; rank {self._comm.rank} is still at work, and ends when that is done")

    def now(self, cause: StopCause) -> NoReturn:
        self._once.acquire()
        if tell_launcher:
            tell_launcher(cause)
        elif cause.findings:
            _tell_torchrun(cause)
            if (speaker := self._speaker(cause)) == self._comm.rank:
                terminal.show(cause.findings)
            else:  # a launcher kills the speaker as soon as one rank exits
                process.wait_until(lambda: self._comm.is_gone(speaker), GRACE + 1.5)
        process.exit_now(cause.exit_code)

    def _speaker(self, cause: StopCause) -> int:
        return next((rank for rank in self._comm.on_my_terminal if rank not in cause.absent), self._comm.rank)


def _tell_torchrun(cause: StopCause) -> None:
    """torchrun ends with a summary of its own, and quotes this file in it."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if path:
        headlines = "\n".join(map(headline, cause.findings))
        details = {"py_callstack": headlines, "timestamp": str(int(time.time()))}
        with suppress(OSError), open(path, "w", encoding="utf-8") as file:
            json.dump({"message": {"message": headlines, "extraInfo": details}}, file)
