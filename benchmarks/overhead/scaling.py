"""What the guard adds to a step at 2, 4 and 8 ranks, on a model with 160 parameters and next to no arithmetic.

The ranks share this machine's cores, so wall time grows with their number. CPU time is that of one rank's threads.
"""

import statistics
import time
from collections.abc import Callable

import torch
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from benchmarks.overhead import runs, traffic
from d2_ddp_guard import Guard, GuardedDDP

_LAYERS, _ROUNDS, _STEPS = 80, 20, 10


def main() -> None:
    for ranks in (2, 4, 8):
        runs.on_ranks(ranks, _measure)
    traffic.main()


def _stepper(model: torch.nn.Module, guard: Guard | None = None) -> Callable[[], None]:
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-4), torch.ones(2, 8)

    def run() -> None:
        for _ in guard.steps(range(_STEPS)) if guard else range(_STEPS):
            loss = model(inputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            if guard:
                guard.after_backward(loss)
            optimizer.step()

    return run


def _measure(_: str) -> None:
    chains = [torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(_LAYERS))) for _ in range(2)]
    guarded = GuardedDDP(chains[0])
    with Guard(guarded) as guard:

        def votes() -> None:
            for _ in range(_STEPS):
                guard._session._job.comm.vote([0] * 6 * _LAYERS)

        variants = [_stepper(DistributedDataParallel(chains[1])), _stepper(guarded, guard), votes]
        rounds = [[_milliseconds(run) for run in variants] for _ in range(1 + _ROUNDS)][1:]
    for which, clock in enumerate(("wall", "CPU")):
        stock, ours, vote = ([each[variant][which] for each in rounds] for variant in range(3))
        low, middle, high = statistics.quantiles([b - a for a, b in zip(stock, ours, strict=True)], n=4)
        runs.say(
            f"{comm.get_world_size()} ranks, {clock} time: stock {statistics.median(stock):.1f} ms a step, the guard "
            f"adds {middle:.1f} ({low:.1f} to {high:.1f}); a vote alone takes {statistics.median(vote):.1f}"
        )


def _milliseconds(run: Callable[[], None]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    run()
    return 1000 * (time.perf_counter() - wall) / _STEPS, 1000 * (time.process_time() - cpu) / _STEPS
