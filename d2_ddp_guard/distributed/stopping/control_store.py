"""What the ranks of a job post in the c10d store. No call here waits for another rank."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch.distributed as dist

from d2_ddp_guard.distributed.stopping.state_machine import StopCause

# One counter carries all the news, so that a quiet poll is a single request. Each kind starts at one of its bits.
_BITS = {"ended": 0, "left": 14, "done": 28, "host_left": 42, "provisional": 43, "search": 44, "status_calls": 45}


class StoreLost(Exception):
    """The process that serves the store has gone."""


@dataclass(frozen=True)
class News:
    ended: int = 0
    left: int = 0
    done: int = 0
    """How many ranks need nobody to wait for them."""
    host_left: int = 0
    provisional: int = 0
    search: int = 0
    """A rank has lost a connection, and finds its own peers alive."""
    status_calls: int = 0


class ControlStore:
    def __init__(self, store: dist.Store) -> None:
        self.is_lost = False
        self._store = store

    def news(self, add: str | None = None) -> News:
        """After adding one to the field named `add`."""
        total = self._call("add", "news", 1 << _BITS[add] if add else 0)
        return News(*(total % (1 << above) >> bit for bit, above in pairwise((*_BITS.values(), 63))))

    def propose(self, cause: StopCause) -> StopCause:
        """The first proposal is the job's cause; every caller gets that one."""
        return self._first("ended", cause)

    def leave(self, cause: StopCause) -> StopCause:
        """Returns the cause of the first rank to leave."""
        self.post(f"left/{cause.leaver}", True)
        return self._first("left", cause)

    def cause(self, kind: str) -> StopCause:
        """The first that is "ended", "left" or "provisional". Only after the news said so."""
        return StopCause.decode(self._call("get", kind))

    def post_provisional(self, cause: StopCause, seconds: float) -> bool:
        """Whether this is the first: unless another is proposed within `seconds`, it will be the job's cause."""
        if self.count("provisional", 1) > 1:
            return False
        self.post("provisional", seconds)
        self._first("provisional", cause)
        return True

    def count(self, what: str, add: int = 0) -> int:
        return int(self._call("add", f"count/{what}", add))

    def post(self, key: str, value: Any) -> None:
        self._call("set", f"post/{key}", json.dumps(value))

    def read(self, key: str) -> Any:
        """None if nothing was posted."""
        return json.loads(self._call("compare_set", f"post/{key}", "", "null"))

    def _first(self, kind: str, cause: StopCause) -> StopCause:
        winner = StopCause.decode(self._call("compare_set", kind, "", cause.encode()))
        self.news(add=kind)
        return winner

    def _call(self, method: str, *arguments: Any) -> Any:
        # torch prints a C++ stack for each failed request, so one is all we make.
        if not self.is_lost:
            try:
                return getattr(self._store, method)(*arguments)
            except (RuntimeError, OSError):
                self.is_lost = True
        raise StoreLost
