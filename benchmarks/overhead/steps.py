"""Step time, guard on against guard off. Both trainers compute the same numbers, and take turns at going first."""

import time
from collections.abc import Sequence
from functools import partial

from detectron2.utils import comm

from benchmarks.overhead import runs
from benchmarks.spread import ratio
from testing.stepping import stepping

_WARM_UP = 3


def main() -> None:
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure, "the tiny config", runs.TINY, 150, False)
        runs.on_ranks(ranks, _measure, "Mask R-CNN R50-FPN, small images", runs.R50_SMALL, 30, False)


def control() -> None:
    """Neither trainer is guarded: how far from 1 the method itself strays."""
    runs.on_ranks(1, _measure, "stock against stock, R50-FPN", runs.R50_SMALL, 30, False, (False, False))


def with_the_flag() -> None:
    runs.on_ranks(2, _measure, "the tiny config with an unused layer, stock with the flag", runs.TINY, 150, True)


def _measure(
    data: str, title: str, model: runs.Model, pairs: int, unused: bool, ways: Sequence[bool] = (False, True)
) -> None:
    trainers = []
    for guarded in ways:
        prepare = partial(runs.add_unused_layer, flag=not guarded) if unused else lambda _: None
        trainers.append(runs.build(data, model, guarded=guarded, prepare=prepare))
    times: list[list[float]] = [[], []]
    with stepping(trainers[0]) as stock, stepping(trainers[1]) as ours:
        for pair in range(_WARM_UP + pairs):
            for which in (0, 1) if pair % 2 else (1, 0):
                comm.synchronize()
                start = time.perf_counter()
                (stock, ours)[which]()
                times[which].append(time.perf_counter() - start)
    slowest = [[max(each) for each in zip(*comm.all_gather(own[_WARM_UP:]), strict=True)] for own in times]
    runs.say(f"{title}, {comm.get_world_size()} rank(s): {ratio(slowest[1], slowest[0])}")
