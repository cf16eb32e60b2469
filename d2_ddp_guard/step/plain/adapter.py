"""Screens the targets of a plain loop on their way into the model."""

import math
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from d2_ddp_guard.core.unchecked import NOT_CHECKED, not_checked
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.data.rules.boxes import GEOMETRY_RULES
from d2_ddp_guard.step.ground_truth import GroundTruth, on_host
from d2_ddp_guard.step.plain import forms
from d2_ddp_guard.step.plain.detectors import Detector, describe
from d2_ddp_guard.step.policy import SamplePolicy
from d2_ddp_guard.step.pool import Pool
from d2_ddp_guard.step.rules.targets import LOOP_WORDING, check_background, check_pooled_format, unless_meant
from d2_ddp_guard.step.samples import check_truth, rows_without

if TYPE_CHECKING:
    from d2_ddp_guard.engine.guard import Call, Guard

Reader = Callable[..., Iterable[GroundTruth] | None]


class TargetScreen:
    """Silent about a model whose arguments hold no targets that it knows, unless the user asked for the check."""

    def __init__(self, guard: "Guard", num_classes: int | None, reader: Reader | None) -> None:
        if num_classes is not None and (
            isinstance(num_classes, bool) or int(num_classes) != num_classes or num_classes < 1
        ):
            raise ValueError(f"num_classes is {num_classes!r}; it takes a positive integer")
        if reader is not None and not callable(reader):
            raise TypeError("ground_truth takes a function of the model's arguments that returns a list of GroundTruth")
        self._guard, self._num_classes, self._reader = guard, num_classes, reader
        self._triage = SamplePolicy(guard, LOOP_WORDING)
        self._detector = Detector("the model", None)
        self._pool = Pool()
        self._settled: frozenset[str] = frozenset()
        self._warned_of_background = False
        self._is_first = True

    def follow(self, model: torch.nn.Module) -> None:
        self._detector = describe(model, self._num_classes)

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> "Call | None":
        if not torch.is_grad_enabled():  # validation, in the middle of a step
            return None
        targets = None if self._reader else forms.find_targets(arguments, keywords)
        is_assumed = targets is not None and targets.are_dicts and not self._detector.is_torchvision
        truths = (
            on_host(forms.read_targets(targets, arguments, keywords)) if targets else self._ask(arguments, keywords)
        )
        truths = [forms.with_fewer_assumptions(truth) for truth in truths] if is_assumed else truths
        self._say_what_is_not_checked(truths)
        if not truths:
            return None
        first = len(self._guard.truths)
        record_truths(self._guard, truths)
        self._judge_pool(truths, is_assumed)
        items = list(targets.items) if targets else [None] * len(truths)
        screened = [self._screen(item, first + index, is_assumed) for index, item in enumerate(items)]
        if targets is None or all(new is old for new, old in zip(screened, items, strict=True)):
            return None
        mended = tuple(screened) if isinstance(targets.items, tuple) else screened
        if isinstance(targets.place, str):
            return arguments, {**keywords, targets.place: mended}
        return (*arguments[: targets.place], mended, *arguments[targets.place + 1 :]), keywords

    def _ask(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[GroundTruth]:
        if self._reader is None:
            return []
        try:
            with torch.no_grad():
                answer = self._reader(*arguments, **keywords)
                truths = [answer] if isinstance(answer, GroundTruth) else list(answer or ())
            if strange := [type(each).__name__ for each in truths if not isinstance(each, GroundTruth)]:
                raise TypeError(f"it returned a {strange[0]} in place of a GroundTruth")
            return on_host(truths)
        except Exception as error:
            self._reader = lambda *_, **__: None
            finding = NOT_CHECKED.finding(
                f"ground truth: your ground_truth function failed ({type(error).__name__}: {error}) and is now off; "
                "training goes on",
                severity="warning",
                fix="make it take the model's own arguments, and return one GroundTruth for each image",
                stack="".join(traceback.format_exception(error)),
            )
            self._guard.job.report([finding])
            return []

    def _say_what_is_not_checked(self, truths: Sequence[GroundTruth]) -> None:
        is_first, self._is_first = self._is_first, False
        name = self._detector.name
        if is_first and not truths and self._detector.head and not self._reader:
            why = f"no argument of {name} is a list of BoxList, or of dicts with a label for each box"
            finding = not_checked("ground truth", why, "describe your targets with Guard(ground_truth=...)")
        elif is_first and self._detector.head is None and any(truth.labels is not None for truth in truths):
            finding = not_checked(
                "labels", f"{name} has no class count that the guard knows", "pass Guard(num_classes=...)"
            )
        else:
            return
        self._guard.job.report([finding], on_every_rank=True)

    def _judge_pool(self, truths: Sequence[GroundTruth], is_assumed: bool) -> None:
        table, detector = self._pool.add(truths), self._detector
        if table is None:
            return
        if finding := check_pooled_format(table, in_pixels=detector.is_torchvision and not self._reader):
            self._pool.close()
            self._settled = GEOMETRY_RULES
            self._triage.report([unless_meant(finding, detector.name) if is_assumed else finding])
        elif detector.zero_is_background and not self._reader:
            finding = check_background(table)
            if finding and (finding.severity == "error" or not self._warned_of_background):
                self._warned_of_background = True
                self._triage.report([finding])

    def _screen(self, item: Any, index: int, is_assumed: bool) -> Any:
        truth = self._guard.truths[index]
        faults: list[Fault] = check_truth(truth, self._detector.head, f"target {index} of the batch")
        faults = [fault for fault in faults if fault.finding.rule not in self._settled]
        count = len(truth.boxes)
        can_drop = bool(faults) and item is not None and forms.can_drop(item, count, int(rows_without(faults).sum()))
        unsafe = self._triage.judge(faults, count, familiar=not is_assumed, can_drop=can_drop)
        if not unsafe:
            return item
        self._guard.truths[index] = truth.only(rows_without(unsafe))
        return forms.with_only(item, rows_without(unsafe))


def record_truths(guard: "Guard", truths: Sequence[GroundTruth]) -> None:
    """Leaves a forward's ground truth with the guard. What the user has said of the images stays."""
    if len(guard.images) == len(guard.truths):
        guard.images += [{"file_name": truth.file_name, "image_id": truth.image_id} for truth in truths]
    guard.truths += truths
    guard.pixels += sum(int(math.prod(truth.image_size)) for truth in truths if truth.image_size is not None)
