"""Spreads work over the processor's cores, in a process that is ours to fork."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

# More would wait for the process that collects their results.
_MOST_WORKERS, _FEWEST_TASKS_EACH = 6, 16
_cores = ContextVar("cores", default=1)


@contextmanager
def all_cores() -> Iterator[None]:
    """For the command line. A user's script may hold threads and devices that a fork would upset."""
    token = _cores.set(len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1)
    try:
        yield
    finally:
        _cores.reset(token)


def in_order(work: Callable[[int], T], count: int) -> Iterator[T]:
    """`map(work, range(count))`. What a worker cannot do, for any reason, is done here, and so raises here."""
    workers = min(_cores.get(), _MOST_WORKERS, count // _FEWEST_TASKS_EACH)
    with ExitStack() as ending:
        lines: dict[int, Any] = {}
        with suppress(OSError):
            for first in range(workers if workers > 1 else 0):
                lines[first] = _start(work, range(first, count, workers), ending)
        for task in range(count):
            try:
                result = lines[task % workers].recv() if lines else work(task)
            except (KeyError, EOFError, OSError):
                result = work(task)
            yield result


def _start(work: Callable[[int], Any], tasks: Sequence[int], ending: ExitStack) -> Any:
    # Unlike a pool's, these workers need no thread or semaphore, and end by themselves when their parent is killed.
    ours, theirs = multiprocessing.Pipe()

    def serve() -> None:
        ours.close()
        with suppress(Exception, KeyboardInterrupt):
            for task in tasks:
                theirs.send(work(task))

    worker = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    with theirs:
        ending.enter_context(ours)
        worker.start()
    ending.callback(worker.join)
    ending.callback(worker.kill)
    return ours
