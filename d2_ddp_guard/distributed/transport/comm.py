"""The guard's own line between ranks. It never uses the training group, which may be what is stuck."""

import hashlib
import itertools
import json
import os
import socket
import sys
import time
import uuid
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from d2_ddp_guard.core import first_line
from d2_ddp_guard.distributed.collectives import collective_log, crash_record
from d2_ddp_guard.distributed.rules.agreement import Groups
from d2_ddp_guard.distributed.transport import wire
from d2_ddp_guard.distributed.transport.local_vote import TOKEN_BYTES, LocalVote
from d2_ddp_guard.distributed.transport.tree import FAN, branches_of, peers_of
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import process, threads

T = TypeVar("T")
Ints = NDArray[np.int64]
_Parcel = dict[str, list[int]]
"""Distinct values, encoded, with the ranks that each is from or for."""

# The watchdog decides when waiting is hopeless, so the group's own limit is far away.
_NEVER = timedelta(days=7)
_WAIT_SLICE = timedelta(seconds=0.1)
_PROBE_TAG = 0x6432

_open: "weakref.WeakKeyDictionary[Any, Comm]" = weakref.WeakKeyDictionary()
# A group with a collective in flight blocks in its destructor.
_retired: list["Comm"] = []


def digest(value: Any) -> int:
    """A non-negative int64 that is the same in every process."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "big")


class Comm:
    """The ranks of one process group. Methods marked collective are called by all, in the same order."""

    def __init__(self, process_group: Any = None, *, rank: int = 0) -> None:
        """Without a group, `rank` is alone."""
        self.members: list[int] = [rank] if process_group is None else dist.get_process_group_ranks(process_group)
        """Global ranks, as users know them. Lists of per-rank values are in this order."""
        self.rank: int = rank if process_group is None else dist.get_rank()
        self.size = len(self.members)
        self.is_first = self.rank == self.members[0]
        self.while_waiting: Callable[[], None] = lambda: None
        """Called between slices of a wait; it may raise to give up."""
        self.is_in_flight, self.name, self.begun = False, "", 0
        """The name is the same on all ranks, and so is the count of collectives once they have all come."""
        self.neighbours: crash_record.Neighbours | None = None
        self.on_my_terminal = [self.rank]
        self.subgroups: list[list[int]] = []
        """The members of each small group that this rank is in: its branches of the tree, and its machine."""
        self._branches: list[tuple[Any, bool]] = []
        self._connections: dict[int, tuple[Any, int]] = {}
        """For each rank that shares a circle with this one: a group, and its place there."""
        self._prefixes = itertools.count()
        self.local_vote: LocalVote | None = None
        self._last_said: tuple[object, object, bytes] = None, None, b""
        self.why_no_gloo = ""
        """If any rank's gloo has failed to connect, all talk through the store, which is slower."""
        self._turns = itertools.count(1)
        self._recent: deque[Any] = deque(maxlen=16)  # freed after the groups, which join their threads
        if self.size > 1:
            self._connect(process_group)

    def _connect(self, process_group: Any) -> None:
        # A forked loader worker holds copies of its rank's sockets, so no rank would see that one die.
        process.end_orphans(get_worker_info)
        if is_gloo := dist.get_backend(process_group) == "gloo":
            dist.barrier(process_group)  # this fails at once if a rank has died; joining would wait
        collective_log.start(process_group, is_aligned=is_gloo)
        client, position = torch_private.own_store_client(), self.members.index(self.rank)
        shared = dist.PrefixStore(f"d2_ddp_guard/{digest(self.members)}", client)
        self.name = _new_name(shared, position, self.size, client.timeout)
        self._store = dist.PrefixStore(self.name, shared)
        if "gloo" not in dist.get_backend(process_group):
            self._try_gloo(position)
        if not self.why_no_gloo:
            for group, places in self._join_tree(position, client.timeout):
                self._branches.append((group, places.stop - places.start == self.size))
                self._enter_subgroup(group, [self.members[place] for place in places])
        self._meet_neighbours(client.timeout)

    def _try_gloo(self, position: int) -> None:
        """With groups of its own, since one that gives up soon on a peer would do so in every collective."""
        why, self.why_no_gloo = "", "it has not been tried"  # so the verdict goes through the store
        try:
            for group, _ in self._join_tree(position, timedelta(seconds=10 + self.size / 10)):
                self.keep(group)
        except RuntimeError as error:
            why = f"on rank {self.rank}: {first_line(error)}"
        self.why_no_gloo = self.gather_broadcast(
            why, lambda told: min(filter(None, told.values()), key=lambda each: "timeout" in each.lower(), default="")
        )
        self._recent.clear()

    def _join_tree(self, position: int, timeout: timedelta) -> Iterator[tuple[Any, range]]:
        prefixed = self.new_store()
        for places in branches_of(position, self.size):
            store = dist.PrefixStore(f"{places.start}/{places.step}", prefixed)
            yield dist.ProcessGroupGloo(store, places.index(position), len(places), timeout), places

    def _meet_neighbours(self, timeout: timedelta) -> None:
        cards, machines, needs_a_group = self.gather_scatter([_terminal_id(), *crash_record.address()], self._introduce)
        beside, prefixed = [rank for rank, *_ in cards], self.new_store()
        terminals = {rank: terminal for rank, terminal, *_ in cards}
        self.on_my_terminal = [rank for rank in beside if terminals[rank] == terminals[self.rank]]
        self.neighbours = crash_record.Neighbours({rank: box for rank, _, _, *box in cards}, machines)
        if needs_a_group and not self.why_no_gloo:
            store = dist.PrefixStore(str(beside[0]), prefixed)
            self._enter_subgroup(dist.ProcessGroupGloo(store, beside.index(self.rank), len(beside), timeout), beside)
        elif len(beside) > 1 and beside not in self.subgroups:
            self.subgroups.append(beside)
        if len(beside) == self.size <= FAN and sys.platform == "linux" and not self.why_no_gloo:
            position, patience = self.members.index(self.rank), _WAIT_SLICE.total_seconds()
            self.local_vote = LocalVote.connect(self.name, position, self.size, self.any, patience)

    def _introduce(self, told: dict[int, Any]) -> Groups:
        """For each rank: those on its machine, those on its peers' machines, and whether no branch spans its own."""
        on_host: dict[str, list[int]] = {}
        for place, (_, host, *_) in enumerate(told.values()):
            on_host.setdefault(host, []).append(place)
        ranks, hosts, answers = self.members, [host for _, host, *_ in told.values()], []
        for places in on_host.values():
            cards = [[ranks[place], *told[ranks[place]]] for place in places]
            is_spanned = any(set(places) <= set(branch) for branch in branches_of(places[0], self.size))
            for place in places:
                others = sorted({hosts[peer] for peer in peers_of(place, self.size)} - {hosts[place]})
                machines = [[ranks[each] for each in on_host[host]] for host in others]
                answers.append(([ranks[place]], [cards, machines, not is_spanned and len(places) > 1]))
        return answers

    def _enter_subgroup(self, group: Any, members: list[int]) -> None:
        self.subgroups.append(members)
        self._connections |= {rank: (group, place) for place, rank in enumerate(members) if rank != self.rank}

    @classmethod
    def of(cls, process_group: Any = None) -> "Comm":
        """Collective on first use. The default is all ranks, or this process alone."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        process_group = process_group or dist.group.WORLD
        if process_group not in _open:
            _open[process_group] = cls(process_group)
        return _open[process_group]

    @classmethod
    def alone(cls) -> "Comm":
        return cls(rank=dist.get_rank() if dist.is_available() and dist.is_initialized() else 0)

    @staticmethod
    def connected() -> list["Comm"]:
        return [each for each in list(_open.values()) if each.name]

    def retire(self) -> None:
        """After a stop, ranks may be out of step on this line; the next user gets a new one."""
        for process_group in [group for group, ranks in _open.items() if ranks is self]:
            _retired.append(_open.pop(process_group))

    def new_store(self) -> dist.Store:
        """An empty corner of the store, the same on all ranks."""
        return dist.PrefixStore(str(next(self._prefixes)), self._store)

    def new_stores(self) -> Iterator[dist.Store | None]:
        """A series of its own: ranks may take different numbers of them."""
        prefixed = self.new_store() if self.size > 1 else None
        return (prefixed and dist.PrefixStore(str(number), prefixed) for number in itertools.count())

    def vote(self, ballot: Sequence[int] | NDArray[Any], operation: Any = dist.ReduceOp.MAX) -> NDArray[Any]:
        """Collective: an element-wise maximum. To see whether x is equal everywhere, vote x and -x."""
        tally = np.array(ballot, dtype=getattr(ballot, "dtype", np.int64))
        self.begun += 1
        if self.why_no_gloo:
            merge: Any = np.sum if operation == dist.ReduceOp.SUM else np.max
            merged = self._ask(tally.tolist(), lambda told: [(self.members, merge([*told.values()], 0).tolist())])
            return np.array(merged, tally.dtype)
        tensor = torch.from_numpy(tally)
        for group, _ in self._branches:
            self.wait(torch_private.all_reduce(group, tensor, operation, _NEVER))
        for group, is_top in reversed(self._branches):
            if not is_top:
                self.wait(torch_private.broadcast_from_first(group, tensor, _NEVER))
        return tally

    def is_unanimous(self, ballot: list[int], long_ballot: Ints | None) -> bool:
        """Collective, and much quicker than a vote. False if that cannot be told. `long_ballot` is never changed."""
        if self.local_vote is None:
            return False
        last_ballot, last_long, token = self._last_said
        if ballot != last_ballot or long_ballot is not last_long:
            said = array("q", ballot).tobytes() + (b"" if long_ballot is None else long_ballot.tobytes())
            token = hashlib.blake2b(said, digest_size=TOKEN_BYTES).digest()
            self._last_said = ballot, long_ballot, token
        self.begun, self.is_in_flight = self.begun + 1, True
        answer = self.local_vote.is_unanimous(token, self.while_waiting)
        self.is_in_flight = False
        return answer

    def any(self, flag: object) -> bool:
        """Collective."""
        return bool(self.vote([bool(flag)])[0])

    def total(self, counts: Sequence[int]) -> list[int]:
        """Collective: element-wise sums."""
        return list(self.vote(counts, dist.ReduceOp.SUM).tolist())

    def all_equal(self, value: Any) -> bool:
        """Collective."""
        mine = digest(value)
        highest, minus_lowest = self.vote([mine, -mine])
        return bool(highest == -minus_lowest)

    def gather_broadcast(self, value: Any, rule: Callable[[dict[int, Any]], T]) -> T:
        """Collective: the first rank applies `rule` to every rank's `value`, and all get the result.

        Both are JSON, and may hold findings. No other rank sees the values, or the job's traffic would be quadratic.
        """
        return self.gather_scatter(value, lambda told: [(self.members, rule(told))])  # type: ignore[no-any-return]

    def compare(self, value: Any, rule: Callable[[Groups], T]) -> T:
        """Collective: `gather_broadcast` from each distinct value and its ranks. One vote if all are equal."""
        if self.all_equal(value):
            return rule([(self.members, value)])
        return self.gather_broadcast(value, lambda told: rule(grouped(told)))

    def gather_scatter(self, value: Any, rule: Callable[[dict[int, Any]], Groups]) -> Any:
        """Collective: as `gather_broadcast`, but `rule` says which ranks get which result."""
        self.begun += 1
        return self._ask(value, rule)

    def _ask(self, value: Any, rule: Callable[[dict[int, Any]], Groups]) -> Any:
        def answer(parcel: _Parcel) -> _Parcel:
            values = {rank: each for text, ranks in parcel.items() for each in [wire.loads(text)] for rank in ranks}
            answers: _Parcel = {}
            try:
                for ranks, result in rule({rank: values[rank] for rank in self.members}):
                    answers.setdefault(wire.dumps([result, None]), []).extend(ranks)
            except Exception as error:  # the others must not be left waiting
                return {wire.dumps([None, first_line(error)]): self.members}
            return answers

        carry = self._through_store if self.why_no_gloo else self._through_tree
        result, failure = wire.loads(carry(wire.dumps(value), answer))
        if failure:
            raise RuntimeError(f"the ranks could not be compared: {failure}")
        return result

    def _through_tree(self, text: str, answer: Callable[[_Parcel], _Parcel]) -> str:
        parcel, below = {text: [self.rank]}, []
        for group, _ in self._branches:
            parts, parcel = self._gather(group, parcel), {}
            below.append([{rank for ranks in part.values() for rank in ranks} for part in parts])
            for each, ranks in (item for part in parts for item in part.items()):
                parcel.setdefault(each, []).extend(ranks)
        parcel = answer(parcel) if self.is_first else {}
        for (group, _), senders in zip(reversed(self._branches), reversed(below), strict=True):
            parcel = self._scatter(group, [_part_for(ranks, parcel) for ranks in senders])
        return next(iter(parcel))

    def _gather(self, group: Any, parcel: _Parcel) -> list[_Parcel]:
        """Empty, but on the group's first member."""
        data = json.dumps(parcel).encode()
        length = np.array([len(data)])
        self.wait(torch_private.all_reduce(group, torch.from_numpy(length), dist.ReduceOp.MAX, _NEVER))
        mine = _padded(data, length[0])
        parts = [torch.empty_like(mine) for _ in range(group.size() if group.rank() == 0 else 0)]
        self.wait(group.gather([parts] if parts else [], [mine], dist.GatherOptions()))
        return [json.loads(each.numpy().tobytes()) for each in parts]

    def _scatter(self, group: Any, parcels: list[_Parcel]) -> _Parcel:
        """Only the group's first member has `parcels`."""
        encoded = [json.dumps(each).encode() for each in parcels]
        length = np.array([max(map(len, encoded), default=0)])
        self.wait(torch_private.broadcast_from_first(group, torch.from_numpy(length), _NEVER))
        mine, parts = _padded(b"", length[0]), [_padded(each, length[0]) for each in encoded]
        self.wait(group.scatter([mine], [parts] if parts else [], dist.ScatterOptions()))
        return json.loads(mine.numpy().tobytes())  # type: ignore[no-any-return]

    def _through_store(self, text: str, answer: Callable[[_Parcel], _Parcel]) -> str:
        """A rank has read its answer before it speaks again, so one set of keys is enough."""
        store: Any = self._store
        turn = next(self._turns)
        store.set(f"said/{self.rank}", text)
        store.add("said", 1)
        if self.is_first:
            self._await_count("said", turn * self.size)
            parcel: _Parcel = {}
            for rank, said in zip(
                self.members, store.multi_get([f"said/{each}" for each in self.members]), strict=True
            ):
                parcel.setdefault(said.decode(), []).append(rank)
            answers = {f"answer/{rank}": each for each, ranks in answer(parcel).items() for rank in ranks}
            store.multi_set(list(answers), list(answers.values()))
            store.add("answered", 1)
        self._await_count("answered", turn)
        return str(store.get(f"answer/{self.rank}").decode())

    def _await_count(self, key: str, count: int) -> None:
        self.is_in_flight = True
        while self._store.add(key, 0) < count:
            time.sleep(max(0.001, self.size / 10_000))
            self.while_waiting()
        self.is_in_flight = False

    def keep(self, holder: Any) -> None:
        """gloo's thread must not be the last to hold a tensor. Freeing one takes the GIL, and a thread that asks for
        that while Python shuts down is ended inside a destructor, which aborts the process."""
        self._recent.append(holder)

    def wait(self, work: Any) -> None:
        """In slices, so that signals and a stop on another rank get through."""
        self.keep(work)
        self.is_in_flight = True
        while not _is_over(work):
            self.while_waiting()
        self.is_in_flight = False

    @property
    def peers(self) -> list[int]:
        """The ranks to which this one has a connection: all others, in a job of up to eight."""
        return sorted(self._connections)

    def is_gone(self, rank: int) -> bool:
        """Whether `rank` is a peer, and has closed its connections. A slow, frozen or busy rank has not."""
        if rank not in self._connections:
            return False
        group, place = self._connections[rank]
        try:
            # Posting a receive fails at once on a closed connection. Nobody ever sends under this tag.
            group.recv([torch.empty(1, device="cpu")], place, _PROBE_TAG)
        except RuntimeError:
            return True
        return False


def grouped(told: dict[int, Any]) -> Groups:
    """Each distinct value, with the ranks that hold it."""
    groups: dict[int, tuple[list[int], Any]] = {}
    for rank, value in told.items():
        groups.setdefault(digest(value), ([], value))[0].append(rank)
    return list(groups.values())


def _part_for(ranks: set[int], parcel: _Parcel) -> _Parcel:
    return {text: wanted for text, each in parcel.items() if (wanted := [rank for rank in each if rank in ranks])}


def _padded(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length)), dtype=torch.uint8)


def _is_over(work: Any) -> bool:
    try:
        collective_log.plain_wait(work, _WAIT_SLICE)
    except RuntimeError:
        return bool(work.is_completed() and work.wait() is not False)
    return True


def _new_name(store: dist.Store, position: int, size: int, timeout: timedelta) -> str:
    """One that all ranks get. The store may hold what ranks wrote before a restart, so each proves itself new."""
    mine = uuid.uuid4().hex
    if position:
        store.set(f"hello/{position}", mine)
        name = store.get(f"reply/{mine}").decode()
        store.add(f"joined/{name}", 1)
        return name
    answered: dict[int, bytes] = {}

    def all_have_joined() -> bool:
        for other in range(1, size):
            hello = store.compare_set(f"hello/{other}", "", "none")
            if answered.get(other) != hello:
                answered[other] = hello
                store.set(f"reply/{hello.decode()}", mine)
        return store.add(f"joined/{mine}", 0) >= size - 1

    if not threads.wait_until(all_have_joined, timeout.total_seconds()):
        raise RuntimeError("not every rank has built its guard: build it on all ranks of the model's process group")
    return mine


def _terminal_id() -> str:
    try:
        stream = os.fstat(2)
    except OSError:
        return f"{socket.gethostname()}/{os.getpid()}"
    return f"{socket.gethostname()}/{stream.st_dev}/{stream.st_ino}"
