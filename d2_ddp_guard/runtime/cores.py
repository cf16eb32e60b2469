"""Spreads work over CPU cores with forked workers, but only in a process that the guard owns."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")

# More workers would only wait for the process that collects their results.
_MOST_WORKERS, _FEWEST_TASKS_EACH = 6, 16
_ITEMS_IN_A_TASK = 128
_cores = ContextVar("cores", default=1)


@contextmanager
def all_cores() -> Iterator[None]:
    """Lets `in_order` fork workers inside this context, on Linux.

    Only the guard's command line uses it: a user's script may hold threads and devices that a fork would break.
    """
    token = _cores.set(len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1)
    try:
        yield
    finally:
        _cores.reset(token)


def usable_cores(ranks_on_machine: int) -> int:
    """Returns one rank's share of the machine's cores, or the cores that it is pinned to if those are fewer."""
    machines = os.cpu_count() or 1
    own = len(os.sched_getaffinity(0)) if sys.platform == "linux" else machines
    return max(1, min(own, machines // max(ranks_on_machine, 1)))


def in_order(work: Callable[[int], T], count: int) -> Iterator[T]:
    """Yields `work(0)` to `work(count - 1)` in order, from forked workers if `all_cores` is active.

    A task that a worker fails to deliver, for any reason, is run in this process, so its exception is raised here.
    """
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


def batches_of(items: Sequence[Item]) -> list[Sequence[Item]]:
    """Groups items into tasks for `in_order`. They form a single task if they are few, or no worker may be forked."""
    has_workers = _cores.get() > 1 and len(items) >= 2 * _FEWEST_TASKS_EACH * _ITEMS_IN_A_TASK
    size = _ITEMS_IN_A_TASK if has_workers else max(len(items), 1)
    return [items[start : start + size] for start in range(0, len(items), size)]


def map_in_order(function: Callable[[Item], T], items: Sequence[Item]) -> Iterator[T]:
    """Applies `function` to each item in order, as `map` does. Forked workers do so if there are enough items."""
    if len(batches := batches_of(items)) < 2:
        return map(function, items)
    return chain.from_iterable(in_order(lambda task: list(map(function, batches[task])), len(batches)))


def _start(work: Callable[[int], Any], tasks: Sequence[int], ending: ExitStack) -> Any:
    """Forks a worker for `tasks`, and returns the pipe that carries its results. Closing `ending` kills the worker."""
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
