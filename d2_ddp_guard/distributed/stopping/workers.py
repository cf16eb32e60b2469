"""Gets the stack of the loader worker that a rank waits for. Each forked worker has a thread that writes it."""

import mmap
import os
import struct
import sys
import threading
import time
import traceback
from functools import cache

from d2_ddp_guard.core import format_frames
from d2_ddp_guard.runtime import forks, threads

_HEAD = struct.Struct("<qqq")
"""Holds the pid that is asked, the one that has answered, and the length of its answer."""
_BYTES, _SECONDS_BETWEEN_LOOKS = 32 << 10, 0.5


class WorkerStacks:
    """A page of memory that a rank shares with its forked workers, for one question and its answer."""

    def __init__(self) -> None:
        self._memory, self._owner = mmap.mmap(-1, _BYTES), os.getpid()
        self._asked: tuple[int, int] | None = None
        forks.in_multiprocessing_children(self, WorkerStacks._serve)

    def ask(self, worker: tuple[int, int] | None) -> None:
        """Asks the worker with this number and pid for its stack, or withdraws the question for None."""
        if worker != self._asked:
            self._asked = worker
            _HEAD.pack_into(self._memory, 0, worker[1] if worker else 0, 0, 0)

    def answer(self) -> str:
        if not (worker := self._asked):
            return ""
        _, answered, length = _HEAD.unpack_from(self._memory)
        who = f"It waits for loader worker {worker[0]} (pid {worker[1]})"
        if answered != worker[1]:
            why = "it holds the GIL, was started before the guard, or was not forked"
            return f"{who}, which gives no stack: {why}. Try `py-spy dump --pid {worker[1]}`"
        return f"{who}:\n{self._memory[_HEAD.size : _HEAD.size + length].decode(errors='replace')}"

    def _serve(self) -> None:
        if os.getppid() == self._owner:
            worker = threading.get_ident()
            threads.start_thread("worker", lambda: self._tell_when_asked(worker))

    def _tell_when_asked(self, thread: int) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if _HEAD.unpack_from(self._memory)[0] == os.getpid():
                frames = traceback.extract_stack(sys._current_frames().get(thread))
                # Above the worker's loop lies the stack of the rank that forked it.
                start = max((at for at, each in enumerate(frames) if each.name == "_worker_loop"), default=0)
                text = format_frames(frames[start:]).encode(errors="replace")[_HEAD.size - _BYTES :]
                self._memory[_HEAD.size : _HEAD.size + len(text)] = text
                struct.pack_into("<qq", self._memory, 8, os.getpid(), len(text))


@cache
def stacks_of(pid: int) -> WorkerStacks:
    """Returns the one `WorkerStacks` of the process with this pid."""
    return WorkerStacks()
