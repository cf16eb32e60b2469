"""Step time, guard on against guard off. Both trainers compute the same numbers, and take turns at going first."""

import time
from functools import partial
from typing import Any

import torch
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from benchmarks.overhead import runs

_WARM_UP = 3


def main() -> None:
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure, "the tiny config", runs.TINY, 150, False)
        runs.on_ranks(ranks, _measure, "Mask R-CNN R50-FPN, small images", runs.R50_SMALL, 40, False)


def with_the_flag() -> None:
    runs.on_ranks(2, _measure, "the tiny config with an unused layer, stock with the flag", runs.TINY, 150, True)
    runs.on_ranks(2, _measure, "R50-FPN with an unused layer, stock with the flag", runs.R50_SMALL, 40, True)


def _add_unused_layer(trainer: Any, *, flag: bool) -> None:
    model = trainer.model.module
    model.spare = torch.nn.Linear(8, 8)
    trainer.model = DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=flag)


def _measure(data: str, title: str, model: runs.Model, pairs: int, unused: bool) -> None:
    trainers = []
    for guarded in (False, True):
        prepare = partial(_add_unused_layer, flag=not guarded) if unused else lambda _: None
        trainers.append(runs.build(data, model, guarded=guarded, prepare=prepare))
    times: list[list[float]] = [[], []]
    with runs.stepping(trainers[0]) as stock, runs.stepping(trainers[1]) as ours:
        for pair in range(_WARM_UP + pairs):
            for which in (0, 1) if pair % 2 else (1, 0):
                comm.synchronize()
                start = time.perf_counter()
                (stock, ours)[which]()
                times[which].append(time.perf_counter() - start)
    slowest = [[max(each) for each in zip(*comm.all_gather(own[_WARM_UP:]), strict=True)] for own in times]
    runs.say(f"{title}, {comm.get_world_size()} rank(s): {runs.ratio(slowest[1], slowest[0])}")
