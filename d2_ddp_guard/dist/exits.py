"""How a rank's process ends after a stop: the cause is printed last, and once for each terminal."""

import atexit
import gc
import io
import json
import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.text import render
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.store import StopCause

GRACE = 3.0
"""Seconds that a main thread has to take a stop, before the watchdog ends the process under it."""

tell_launcher: Callable[[StopCause], None] | None = None
"""Set in ranks whose parent process prints for all of them."""


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def exit_now(code: int) -> NoReturn:
    """From any thread. No destructor runs, since one may wait for a collective that will never end."""
    for child in multiprocessing.active_children():
        child.kill()
    terminal.flush()
    os._exit(code)


class Exit:
    """Built on all ranks together."""

    def __init__(self, ranks: Comm) -> None:
        self._ranks = ranks
        self._once = threading.Lock()
        terminals = ranks.gather(_terminal_id())
        mine = terminals[ranks.members.index(ranks.rank)]
        self._sharing = [rank for rank, other in zip(ranks.members, terminals, strict=True) if other == mine]

    def after_unwinding(self, ending: StopCause) -> None:
        """On the main thread, once the stop's exception has reached the top."""
        if self._ranks.size == 1:
            terminal.show(ending.findings)
            return
        with self.within(GRACE, ending):
            atexit._run_exitfuncs()
            _flush_open_files()
        self.now(ending)

    @contextmanager
    def within(self, seconds: float, ending: StopCause) -> Iterator[None]:
        """End the process if the block takes longer."""
        timer = threading.Timer(seconds, self.now, [ending])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def now(self, ending: StopCause) -> NoReturn:
        self._once.acquire()
        speaker = next((rank for rank in self._sharing if rank not in ending.absent), self._ranks.rank)
        if tell_launcher:
            tell_launcher(ending)
        elif ending.findings:
            _tell_torchrun(ending)
            if speaker == self._ranks.rank:
                terminal.show(ending.findings)
            else:  # a launcher kills the speaker as soon as one rank exits
                wait_until(lambda: self._ranks.is_gone(speaker), GRACE + 1.5)
        exit_now(ending.exit_code)


def _terminal_id() -> str:
    try:
        stream = os.fstat(2)
    except OSError:
        return f"{socket.gethostname()}/{os.getpid()}"
    return f"{socket.gethostname()}/{stream.st_dev}/{stream.st_ino}"


def _tell_torchrun(ending: StopCause) -> None:
    """torchrun ends with a summary of its own, and quotes this file in it."""
    path = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if path:
        headlines = "\n".join(render([finding]).splitlines()[0] for finding in ending.findings)
        details = {"py_callstack": headlines, "timestamp": str(int(time.time()))}
        with suppress(OSError), open(path, "w", encoding="utf-8") as file:
            json.dump({"message": {"message": headlines, "extraInfo": details}}, file)


def _flush_open_files() -> None:
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                candidate.flush()
