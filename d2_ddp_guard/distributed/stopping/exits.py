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
from d2_ddp_guard.distributed.stopping.state_machine import StopCause
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.runtime import process, threads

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

    def print_early(self, cause: StopCause) -> None:
        """For a rank that is left to finish its work. A launcher may end it before it does."""
        if cause.findings and not self._has_spoken_early:
            self._has_spoken_early = True
            terminal.say(f"rank {self._comm.rank} is still at work, and then stops for {headline(cause.findings[0])}")

    def now(self, cause: StopCause) -> NoReturn:
        self._once.acquire()
        self.print_cause(cause)
        process.exit_now(cause.exit_code)

    def print_cause(self, cause: StopCause) -> None:
        if tell_launcher:
            tell_launcher(cause)
        elif cause.findings:
            _tell_torchrun(cause)
            # A launcher kills the others as soon as one rank exits, so each waits for those before it to speak.
            speakers = [rank for rank in self._comm.on_my_terminal if rank not in cause.absent]
            before = speakers[: speakers.index(self._comm.rank)] if self._comm.rank in speakers else speakers
            seconds = GRACE + 1.2 + 0.3 * len(before)
            if not before or not threads.wait_until(lambda: any(map(self._comm.is_gone, before)), seconds):
                terminal.show(cause.findings)


def _tell_torchrun(cause: StopCause) -> None:
    """torchrun ends with a summary of its own, and quotes this file in it."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if path:
        headlines = "\n".join(map(headline, cause.findings))
        details = {"py_callstack": headlines, "timestamp": str(int(time.time()))}
        with suppress(OSError), open(path, "w", encoding="utf-8") as file:
            json.dump({"message": {"message": headlines, "extraInfo": details}}, file)
