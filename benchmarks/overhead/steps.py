"""Step time, guard on against guard off. Both trainers compute the same numbers, and take turns at going first."""

import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from detectron2.utils import comm

from benchmarks.overhead import runs
from benchmarks.spread import ratio
from d2_ddp_guard import GuardHook, install
from d2_ddp_guard.ddp import forward_guard
from testing.stepping import stepping

_WARM_UP, _PAIRS = 3, 300


def main() -> None:
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure, "the tiny config, with the hook", runs.TINY, _PAIRS, "hook")
        runs.on_ranks(ranks, _measure, "the tiny config, as under d2-guard run", runs.TINY, _PAIRS, "run")


def control() -> None:
    """Neither trainer is guarded: how far from 1 the method itself strays."""
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure, "the tiny config, stock against stock", runs.TINY, _PAIRS, "stock")


def with_the_flag() -> None:
    runs.on_ranks(
        2, _measure, "the tiny config with an unused layer, stock with the flag", runs.TINY, _PAIRS, "hook", True
    )


def _measure(data: str, title: str, model: runs.Model, pairs: int, way: str, unused: bool = False) -> None:
    def build(*, has_hook: bool) -> Any:
        prepare = partial(runs.add_unused_layer, flag=not has_hook) if unused else lambda _: None
        return runs.build(data, model, guarded=has_hook, prepare=prepare)

    times: list[list[float]] = [[], []]
    with ExitStack() as undo:
        stock = undo.enter_context(stepping(plain := build(has_hook=False)))
        if way == "run":  # what the command does to each process. The first trainer has begun, and stays unguarded
            undo.enter_context(patch.dict(os.environ))  # or later ranks would inherit it
            install(ignore=runs.IGNORED)
        trainer = build(has_hook=way == "hook")
        ours = undo.enter_context(stepping(trainer))
        are_guarded = [any(isinstance(hook, GuardHook) for hook in each._hooks) for each in (plain, trainer)]
        # Where two wrappers share a group the guard orders their buckets, at a cost that one trainer does not have.
        forward_guard._wrappers.discard(plain.model)
        assert are_guarded == [False, way != "stock"]
        for pair in range(_WARM_UP + pairs):
            for which in (0, 1) if pair % 2 else (1, 0):
                comm.synchronize()
                start = time.perf_counter()
                (stock, ours)[which]()
                times[which].append(time.perf_counter() - start)
    slowest = [[max(each) for each in zip(*comm.all_gather(own[_WARM_UP:]), strict=True)] for own in times]
    runs.say(f"{title}, {comm.get_world_size()} rank(s): {ratio(slowest[1], slowest[0])}")
