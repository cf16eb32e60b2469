"""Ends a loader worker whose rank has died.

A forked worker holds copies of its rank's sockets, so the other ranks see no closed connection while it lives.
By itself it may live for ever, blocked on a batch that nobody will read.
"""

import os
import threading
import time
from functools import cache

from torch.utils.data import get_worker_info


@cache
def end_forked_workers_with_their_rank() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_watching)


def _start_watching() -> None:
    threading.Thread(target=_watch, args=[os.getppid()], name="d2-guard-orphan", daemon=True).start()


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    if get_worker_info() is not None:  # any other child is the user's to end
        os._exit(1)
