"""The guard's own line between ranks. It never uses the training group, which may be what is stuck."""

import hashlib
import itertools
import json
import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from d2_ddp_guard.dist.orphans import end_forked_workers_with_their_rank
from d2_ddp_guard.dist.tree import Branch, branches_of
from d2_ddp_guard.pytorch import torch_private

# The watchdog decides when waiting is hopeless, so the group's own limit is far away.
_NEVER = timedelta(days=7)
_WAIT_SLICE = timedelta(seconds=0.1)
_PROBE_TAG = 0x6432

_open: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()
_opened_for: Counter[tuple[int, ...]] = Counter()
# A group with a collective in flight blocks in its destructor.
_retired: list["Comm"] = []


def digest(value: Any) -> int:
    """A non-negative int64 that is the same in every process."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


class Vote:
    """An element-wise maximum over all ranks. To see whether x is equal everywhere, vote x and -x."""

    def __init__(self, ranks: "Comm", ballot: Sequence[int] | NDArray[Any], operation: Any) -> None:
        self._ranks, self._tally = ranks, np.array(ballot, dtype=getattr(ballot, "dtype", np.int64))
        self._operation, self._is_counted = operation, False

    def result(self) -> NDArray[Any]:
        if self._ranks.branches and not self._is_counted:
            self._is_counted, tensor = True, torch.from_numpy(self._tally)
            for _, group in self._ranks.branches:
                self._ranks.wait(torch_private.all_reduce(group, tensor, self._operation, _NEVER))
            for branch, group in reversed(self._ranks.branches):
                if not branch.is_top:
                    self._ranks.wait(torch_private.broadcast_from_first(group, tensor, _NEVER))
        return self._tally


class Comm:
    """The ranks of one process group. Methods marked collective are called by all, in the same order."""

    def __init__(self, process_group: Any = None) -> None:
        self.members: list[int] = [0] if process_group is None else dist.get_process_group_ranks(process_group)
        """Global ranks, as users know them. Lists of per-rank values are in this order."""
        self.rank: int = 0 if process_group is None else dist.get_rank()
        self.size = len(self.members)
        self.while_waiting: Callable[[], None] = lambda: None
        """Called between slices of a wait; it may raise to give up."""
        self.branches: list[tuple[Branch, Any]] = []
        """This rank's groups in the tree that carries a vote."""
        self._sessions = itertools.count()
        if self.size > 1:
            _opened_for[tuple(self.members)] += 1
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            prefix = f"d2_ddp_guard/{attempt}/{digest(self.members)}/{_opened_for[tuple(self.members)]}"
            end_forked_workers_with_their_rank()
            if dist.get_backend(process_group) == "gloo":  # this fails at once if a rank has died; joining would wait
                dist.barrier(process_group)
            client = torch_private.own_store_client()
            self._store = dist.PrefixStore(prefix, client)
            position = self.members.index(self.rank)
            self.group: Any = dist.ProcessGroupGloo(self.new_store(), position, self.size, client.timeout)
            for branch in branches_of(position, self.size):
                group, members = self.group, branch.members
                if len(members) < self.size:
                    store = dist.PrefixStore(f"branch/{members.start}/{members.step}", self._store)
                    group = dist.ProcessGroupGloo(store, members.index(position), len(members), client.timeout)
                self.branches.append((branch, group))

    @classmethod
    def of(cls, process_group: Any = None) -> "Comm":
        """Collective on first use. The default is all ranks, or this process alone."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        process_group = process_group or dist.group.WORLD
        if process_group not in _open:
            _open[process_group] = cls(process_group)
        return _open[process_group]

    def retire(self) -> None:
        """After a stop, ranks may be out of step on this line; the next user gets a new one."""
        for process_group in [group for group, ranks in _open.items() if ranks is self]:
            _retired.append(_open.pop(process_group))

    def new_store(self) -> dist.Store:
        """An empty corner of the store, the same on all ranks."""
        return dist.PrefixStore(str(next(self._sessions)), self._store)

    def vote(self, ballot: Sequence[int] | NDArray[Any]) -> Vote:
        """Collective."""
        return Vote(self, ballot, dist.ReduceOp.MAX)

    def total(self, counts: Sequence[int]) -> list[int]:
        """Collective: element-wise sums."""
        return list(Vote(self, counts, dist.ReduceOp.SUM).result().tolist())

    def all_equal(self, value: Any) -> bool:
        """Collective."""
        mine = digest(value)
        highest, minus_lowest = self.vote([mine, -mine]).result()
        return bool(highest == -minus_lowest)

    def gather(self, value: Any) -> list[Any]:
        """Collective: every rank's JSON `value`. For start-up and rare events only."""
        data = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(data)]
        padded = data.ljust(int(self.vote([len(data)]).result()[0]))
        mine = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        everyone = [torch.empty_like(mine) for _ in self.members]
        self.wait(self.group.allgather([everyone], [mine]))
        return [json.loads(each.numpy().tobytes()) for each in everyone]

    def group_by_value(self, value: Any) -> list[tuple[list[int], Any]]:
        """Collective: each distinct JSON `value`, with the ranks that hold it. One vote if there is only one."""
        if self.all_equal(value):
            return [(self.members, value)]
        holders: dict[int, list[int]] = {}
        for rank, each in zip(self.members, self.gather(digest(value)), strict=True):
            holders.setdefault(each, []).append(rank)
        values = self.gather(value if holders[digest(value)][0] == self.rank else None)
        return [(ranks, values[self.members.index(ranks[0])]) for ranks in holders.values()]

    def wait(self, work: Any) -> None:
        """In slices, so that signals and a stop on another rank get through."""
        while True:
            try:
                work.wait(_WAIT_SLICE)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return
            self.while_waiting()

    def is_gone(self, rank: int) -> bool:
        """Whether `rank` has closed its connections. A slow, frozen or busy rank has not."""
        try:
            # Posting a receive fails at once on a closed connection. Nobody ever sends under this tag.
            self.group.recv([torch.empty(1, device="cpu")], self.members.index(rank), _PROBE_TAG)
        except RuntimeError:
            return True
        return False

    def gone(self) -> list[int]:
        return [rank for rank in self.members if rank != self.rank and self.is_gone(rank)]
