"""What the ranks of a job post in the c10d store. No call here waits for another rank."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch.distributed as dist

from d2_ddp_guard.core.finding import Finding

# One counter carries all the news, so that a quiet poll is a single request.
_ENDED, _LEFT, _HOST_LEFT, _STANDING, _ROLL_CALLS = _UNITS = tuple(1 << bits for bits in (0, 16, 32, 33, 34))


def poll_seconds(world_size: int) -> float:
    """A large job polls less often, so that the store never gets over 1,000 polls a second."""
    return max(0.2, world_size / 1000)


class StoreLost(Exception):
    """The process that serves the store has gone."""


@dataclass(frozen=True)
class StopCause:
    """Why a job ends early: findings, or a signal that is nobody's fault."""

    findings: list[Finding] = field(default_factory=list)
    signal: int | None = None
    absent: list[int] = field(default_factory=list)
    """Ranks that are dead or frozen: they will neither confirm nor print."""
    catchable: bool = False
    """An exception of the user's own, between steps."""

    @property
    def exit_code(self) -> int:
        return 1 if self.signal is None else 128 + self.signal

    def encode(self) -> str:
        return json.dumps([[finding.to_json() for finding in self.findings], self.signal, self.absent, self.catchable])

    @classmethod
    def decode(cls, data: str | bytes) -> "StopCause":
        findings, *rest = json.loads(data)
        return cls([Finding.from_json(finding) for finding in findings], *rest)


@dataclass(frozen=True)
class News:
    ended: bool
    left: int
    """How many ranks have finished."""
    host_left: bool
    standing: bool
    """A rank has an error, and is looking for its cause."""
    roll_calls: int


class ControlStore:
    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._lost = False

    def news(self) -> News:
        return self._add_news(0)

    def propose(self, ending: StopCause) -> StopCause:
        """The first proposal is the job's ending; every caller gets that one."""
        winner = StopCause.decode(self._call("compare_set", "ending", "", ending.encode()))
        self._add_news(_ENDED)
        return winner

    def ending(self) -> StopCause:
        """Only after the news said `ended`."""
        return StopCause.decode(self._call("get", "ending"))

    def stand(self, ending: StopCause, seconds: float) -> bool:
        """Whether this is the first: unless another is proposed within `seconds`, it will be the job's ending."""
        if self.count("standing", 1) > 1:
            return False
        self.post("standing", [ending.encode(), seconds])
        self._add_news(_STANDING)
        return True

    def standing(self) -> tuple[StopCause, float]:
        """Only after the news said `standing`."""
        ending, seconds = self.read("standing")
        return StopCause.decode(ending), seconds

    def leave(self, rank: int, steps: int, voted: bool) -> None:
        self._call("compare_set", "first-to-leave", "", json.dumps([rank, steps, voted]))
        self._add_news(_LEFT)

    def first_to_leave(self) -> tuple[int, int, bool]:
        """Its rank, the steps it began, and whether it voted in the last. Only after the news said `left`."""
        rank, steps, voted = json.loads(self._call("get", "first-to-leave"))
        return rank, steps, voted

    def announce_host_leaves(self) -> None:
        self._add_news(_HOST_LEFT)

    def call_roll(self) -> int:
        return self._add_news(_ROLL_CALLS).roll_calls

    def count(self, what: str, add: int = 0) -> int:
        return int(self._call("add", f"count/{what}", add))

    def post(self, key: str, value: Any) -> None:
        self._call("set", f"post/{key}", json.dumps(value))

    def read(self, key: str) -> Any:
        """None if nothing was posted."""
        return json.loads(self._call("compare_set", f"post/{key}", "", "null"))

    def disconnect(self) -> None:
        self._lost = True

    def _add_news(self, amount: int) -> News:
        total = self._call("add", "news", amount)
        ended, left, host_left, standing = (total % above // unit for unit, above in pairwise(_UNITS))
        return News(ended > 0, left, host_left > 0, standing > 0, total // _ROLL_CALLS)

    def _call(self, method: str, *arguments: Any) -> Any:
        # torch prints a C++ stack for each failed request, so one is all we make.
        if not self._lost:
            try:
                return getattr(self._store, method)(*arguments)
            except (RuntimeError, OSError):
                self._lost = True
        raise StoreLost
