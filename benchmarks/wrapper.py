#!/usr/bin/env python3
"""What GuardedDDP and Guard add to a step, on two CPU ranks.

The model has Mask R-CNN R50's count of trainable tensors and next to no arithmetic, so the times are host
overhead. The variants take turns in one run, because the machine's speed drifts.
"""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import Guard, GuardedDDP
from d2_ddp_guard.ddp.launch import run_on_ranks

LAYERS, ROUNDS, STEPS = 80, 30, 20


class Chain(torch.nn.Module):
    def __init__(self, *, spare: bool) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(LAYERS)))
        self.spare = torch.nn.Linear(8, 8) if spare else None

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.layers(x).square().mean()}


def stepper(model: torch.nn.Module, guard: Guard | None = None) -> Callable[[], None]:
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-4), torch.ones(2, 8)

    def run() -> None:
        for _ in guard.steps(range(STEPS)) if guard else range(STEPS):
            losses = model(x)
            optimizer.zero_grad()
            losses["loss"].backward()
            if guard:
                guard.after_backward(losses)
            optimizer.step()

    return run


def measure() -> None:
    for spare in (False, True):
        under_guard = GuardedDDP(Chain(spare=spare))
        with Guard(under_guard, ignore=["unused-parameters"]) as guard:
            variants = {
                "stock DDP": stepper(DistributedDataParallel(Chain(spare=spare), find_unused_parameters=spare)),
                "GuardedDDP": stepper(GuardedDDP(Chain(spare=spare))),
                "GuardedDDP and Guard": stepper(under_guard, guard),
            }
            times: dict[str, list[float]] = {name: [] for name in variants}
            for _ in range(1 + ROUNDS):
                for name, run in variants.items():
                    start = time.perf_counter()
                    run()
                    times[name].append(1000 * (time.perf_counter() - start) / STEPS)
        if dist.get_rank() == 0:
            print("an unused layer, against stock with the flag on" if spare else "a healthy model")
            for name, values in times.items():
                added = [ours - stock for ours, stock in zip(values[1:], times["stock DDP"][1:], strict=True)]
                low, middle, high = statistics.quantiles(added, n=4)
                total = statistics.median(values[1:])
                print(f"  {name:21} {total:5.2f} ms a step, {middle:+.2f} ms (quartiles {low:+.2f}, {high:+.2f})")


if __name__ == "__main__":
    run_on_ranks(measure, 2, timeout=timedelta(minutes=5), backend="gloo")
