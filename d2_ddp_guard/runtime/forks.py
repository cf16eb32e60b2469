"""Runs the guard's code in forked children, such as loader workers. Python cannot unregister these hooks."""

import multiprocessing.util
import os
import time
from collections.abc import Callable
from functools import cache, partial
from typing import TypeVar

from d2_ddp_guard.runtime.threads import start_thread

T = TypeVar("T")


@cache
def in_every_child(function: Callable[[], object]) -> None:
    """Calls `function` first thing in each forked child. A second call with the same function does nothing."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def in_multiprocessing_children(owner: T, function: Callable[[T], object]) -> None:
    """Calls `function(owner)` in each child that `multiprocessing` forks, for as long as `owner` lives."""
    multiprocessing.util.register_after_fork(owner, function)


@cache
def end_orphans(is_ours: Callable[[], object]) -> None:
    """Ends each forked child for which `is_ours` holds, once this process has died."""

    def follow(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        if is_ours():
            os._exit(1)

    in_every_child(lambda: start_thread("orphan", partial(follow, os.getppid())))
