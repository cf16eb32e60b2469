"""The guard's own time on the main thread, timed directly at every place where a step enters its code.

Tensor arithmetic that a GPU would run is left out. What it costs to launch is kept: the same calls are timed on
as many tensors of one element.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from detectron2.engine import SimpleTrainer, TrainerBase
from detectron2.utils import comm

from benchmarks.overhead import runs
from d2_ddp_guard.d2.regions import RegionWatch
from d2_ddp_guard.d2.session import Session
from d2_ddp_guard.ddp.backward import BackwardWatch
from d2_ddp_guard.ddp.keeper import Keeper
from d2_ddp_guard.step import drift, gradients
from d2_ddp_guard.step.guard import Guard
from d2_ddp_guard.step.probes import Probes

_WARM_UP, _STEPS = 2, 7
_OURS = {
    Session: ("_run_step", "_run_hooks", "_after_backward"),
    Guard: ("_before_forward", "_after_forward", "_before_update"),
    RegionWatch: ("_on_anchors", "_on_proposals"),
    Keeper: ("before_forward", "after_forward", "_on_pass_end"),
    BackwardWatch: ("_on_output", "_on_accumulator", "_end"),
}
_THEIRS = {TrainerBase: ("before_step", "after_step"), SimpleTrainer: ("run_step", "_write_metrics")}


class _Stopwatch:
    """Charges the thread's CPU time, so not the wait for another rank, to the innermost function that is timed."""

    def __init__(self) -> None:
        self.seconds: Counter[str | None] = Counter()
        self._stack: list[str | None] = [None]
        self._since = time.thread_time()

    def timed(self, function: Callable[..., Any], account: str | None) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._charge()
            self._stack.append(account)
            try:
                return function(*arguments, **keywords)
            finally:
                self._charge()
                self._stack.pop()

        call.__qualname__ = function.__qualname__
        return call

    def _charge(self) -> None:
        since, self._since = self._since, time.thread_time()
        self.seconds[self._stack[-1]] += self._since - since  # type: ignore[assignment]


def main() -> None:
    for ranks in (2, 1):  # the last runs in this process, whose classes then stay timed
        runs.on_ranks(ranks, _measure, runs.R50_REAL)


def _time_everything(watch: _Stopwatch) -> None:
    for table, is_ours in ((_OURS, True), (_THEIRS, False)):
        for owner, names in table.items():
            for name in names:
                account = f"{owner.__name__}.{name}" if is_ours else None
                setattr(owner, name, watch.timed(getattr(owner, name), account))
    add_boxes, spare = Probes.add_boxes, [torch.ones(1) for _ in range(1000)]
    boxes = [torch.ones(1, 4) for _ in range(16)]

    def without_arithmetic(function: Callable[..., Any], launch_only: Callable[..., Any]) -> Callable[..., Any]:
        real, launches = watch.timed(function, None), watch.timed(launch_only, "launching kernels")
        return lambda *arguments: (launches(*arguments), real(*arguments))[1]

    checksums = drift._checksums
    gradients._norm = without_arithmetic(gradients._norm, lambda each: gradients._fused_norm(spare[: len(each)]))
    drift._checksums = without_arithmetic(checksums, lambda each: checksums(spare[: len(each)]))  # type: ignore[arg-type]
    Probes.add_boxes = without_arithmetic(  # type: ignore[method-assign]
        add_boxes, lambda _, each, check: add_boxes(Probes(), boxes[: len(each)], check)
    )


def _measure(data: str, model: runs.Model) -> None:
    watch, steps = _Stopwatch(), []
    _time_everything(watch)
    with runs.stepping(runs.build(data, model, guarded=True)) as step:
        for _ in range(_WARM_UP + _STEPS):
            watch.seconds.clear()
            step()
            steps.append({name: 1000 * each for name, each in watch.seconds.items() if name})
    steps = steps[_WARM_UP:]
    low, middle, high = statistics.quantiles([sum(each.values()) for each in steps], n=4)
    runs.say(f"the guard's host time, {comm.get_world_size()} rank(s): {middle:.2f} ms ({low:.2f} to {high:.2f})")
    for name in steps[-1]:
        runs.say(f"  {statistics.median(each.get(name, 0) for each in steps):5.2f} ms  {name}")
