"""The guard's own time on the main thread, timed directly at every place where a step enters its code.

For host time, tensor arithmetic that a GPU would run is left out. What it costs to launch is kept: the same
calls are timed on as many tensors of one element.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from detectron2.data.transforms import ResizeShortestEdge, ResizeTransform
from detectron2.engine import SimpleTrainer, TrainerBase
from detectron2.utils import comm

from benchmarks.overhead import runs
from d2_ddp_guard.ddp.backward import BackwardWatch
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.step import StepOrder
from d2_ddp_guard.integrations.d2.driver import Detectron2Driver
from d2_ddp_guard.step.checks import drift, gradients
from d2_ddp_guard.step.probes import Probes
from testing.stepping import stepping

# Some checks work only in the first steps of a run.
_FIRST_STEPS, _WARM_UP = 50, 1
_OURS = {
    Detectron2Driver: ("_before_step", "_run_step", "_after_step", "_after_backward"),
    StepOrder: ("before_forward", "after_forward", "before_update"),
    Runner: ("_at_module",),
    ReducerController: ("before_forward", "after_forward", "_on_pass_end"),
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
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._charge()
            self._stack.append(account)
            try:
                return function(*arguments, **keywords)
            finally:
                self._charge()
                self._stack.pop()

        return call

    def _charge(self) -> None:
        since, self._since = self._since, time.thread_time()
        self.seconds[self._stack[-1]] += self._since - since  # type: ignore[assignment]


def main() -> None:
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure, "host time, R50-FPN at 800 pixels", runs.R50_REAL, 7, "host")


def with_arithmetic() -> None:
    for ranks, kind in ((1, "all"), (2, "all"), (2, "unused")):
        title = "all the guard's time" + (" with an unused layer" if kind == "unused" else "")
        runs.on_ranks(ranks, _measure, f"{title}, the tiny config", runs.TINY, 40, kind)
        runs.on_ranks(ranks, _measure, f"{title}, R50-FPN on small images", runs.R50_SMALL, 7, kind)


def _time_entries(watch: _Stopwatch, undo: ExitStack) -> None:
    for table, is_ours in ((_OURS, True), (_THEIRS, False)):
        for owner, names in table.items():
            for name in names:
                account = f"{owner.__name__}.{name}" if is_ours else None
                undo.enter_context(patch.object(owner, name, watch.timed(getattr(owner, name), account)))


def _leave_out_arithmetic(watch: _Stopwatch, undo: ExitStack) -> None:
    spare: list[Any] = [torch.ones(1) for _ in range(1000)]
    boxes = [torch.ones(1, 4) for _ in range(16)]

    def replace(owner: Any, name: str, launch_only: Callable[..., Any]) -> None:
        real, launches = watch.timed(getattr(owner, name), None), watch.timed(launch_only, "launching kernels")
        undo.enter_context(patch.object(owner, name, lambda *given: (launches(*given), real(*given))[1]))

    add_boxes, checksums = Probes.add_boxes, drift.checksums_of
    replace(gradients, "_norms_of_parts", lambda each: gradients._fused_norms(spare[: len(each)]))
    replace(drift, "checksums_of", lambda each: checksums(spare[: len(each)]))
    replace(Probes, "add_boxes", lambda _, each, check: add_boxes(Probes(), boxes[: len(each)], check))


def _take_first_steps(step: Callable[[], None], model: Any) -> None:
    """On small images, to be quick."""
    with (
        patch.object(ResizeShortestEdge, "get_transform", lambda _, image: ResizeTransform(*image.shape[:2], 64, 64)),
        patch.object(getattr(model, "module", model).roi_heads, "batch_size_per_image", 8),
    ):
        for _ in range(_FIRST_STEPS):
            step()


def _measure(data: str, title: str, model: runs.Model, count: int, kind: str) -> None:
    watch, steps, totals = _Stopwatch(), [], []
    with ExitStack() as undo:
        _time_entries(watch, undo)
        if kind == "host":
            _leave_out_arithmetic(watch, undo)
        prepare = partial(runs.add_unused_layer, flag=False) if kind == "unused" else lambda _: None
        step = undo.enter_context(stepping(trainer := runs.build(data, model, guarded=True, prepare=prepare)))
        _take_first_steps(step, trainer.model)
        for _ in range(_WARM_UP + count):
            watch.seconds.clear()
            start = time.perf_counter()
            step()
            totals.append(1000 * (time.perf_counter() - start))
            steps.append({name: 1000 * each for name, each in watch.seconds.items() if name})
    steps, total = steps[_WARM_UP:], statistics.median(totals[_WARM_UP:])
    low, middle, high = statistics.quantiles([sum(each.values()) for each in steps], n=4)
    share = "" if kind == "host" else f", {middle / (total - middle):.1%} of the other {total - middle:.0f} ms"
    runs.say(f"{title}, {comm.get_world_size()} rank(s): {middle:.1f} ms ({low:.1f} to {high:.1f}){share}")
    parts = {name: statistics.median(each.get(name, 0) for each in steps) for name in steps[-1]}
    runs.say("  " + ", ".join(f"{name} {each:.2f}" for name, each in parts.items() if each >= 0.1))
