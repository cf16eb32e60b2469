"""Finds the targets of a plain loop, at the model or at its criterion, or asks the user's function for them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from d2_ddp_guard.core import Finding, NotChecked, SettingsError, check_broke, not_checked
from d2_ddp_guard.data import Mask, Table
from d2_ddp_guard.data.rules.box_format import FormatPool
from d2_ddp_guard.data.rules.boxes import BOX_OUTSIDE_IMAGE
from d2_ddp_guard.pytorch.walk import GO_DEEPER, rebuilt
from d2_ddp_guard.runtime.symptoms import is_device_fault
from d2_ddp_guard.step.adapter import Adapter, TargetRules
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.checks.formats import FormatCheck
from d2_ddp_guard.step.ground_truth import GroundTruth, on_host, table_of
from d2_ddp_guard.step.plain import forms
from d2_ddp_guard.step.plain.annotations import check_held_annotations
from d2_ddp_guard.step.plain.criteria import CriterionLabels, ScreenedLabels
from d2_ddp_guard.step.plain.detectors import describe, holds_a_known_one
from d2_ddp_guard.step.rules.certainty import as_warning
from d2_ddp_guard.step.rules.fractions import check_fractions
from d2_ddp_guard.step.rules.targets import check_background, check_pooled_format, unless_meant
from d2_ddp_guard.step.state import StepState

Reader = Callable[..., Iterable[GroundTruth] | None]

_LEVELS_OF_A_BATCH = 2


@dataclass(frozen=True)
class UsersHints:
    """Holds the `num_classes` and `ground_truth` that the user gave to `Guard`."""

    num_classes: int | None = None
    reader: Reader | None = None

    def __post_init__(self) -> None:
        count = self.num_classes
        try:
            is_valid = count is None or (not isinstance(count, bool) and int(count) == count and count >= 1)
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise SettingsError(f"num_classes is {count!r}; it takes a positive integer")
        if self.reader is not None and not callable(self.reader):
            raise SettingsError("ground_truth takes a function from the model's arguments to a list of GroundTruth")


class PlainAdapter(Adapter):
    """Reads the targets of a model of no known framework.

    `detector` describes the module whose calls are read: the model, or a consumer of its targets.
    """

    def __init__(self, model: torch.nn.Module, hints: UsersHints) -> None:
        self.detector, self.reader = describe(model, hints.num_classes), hints.reader
        self.is_assumed = False
        """The last targets went to a module that may read them in a way of its own."""
        self._model, self._num_classes = model, hints.num_classes
        self._model_has_targets = self._are_mmdetections = False
        self._screened = ScreenedLabels()

    def check_dataset(self, dataset: Any, preflight: Any) -> None:
        preflight.report([] if self.reader else check_held_annotations(dataset, self.terms))

    def expects_consumer(self, call: Call) -> bool:
        if self.reader or self.detector.is_known or not forms.find_targets(call, _LEVELS_OF_A_BATCH):
            return False
        return not forms.find_targets(call) or holds_a_known_one(self._model)

    def takes_consumer(self, module: torch.nn.Module, call: Call) -> bool:
        if self.reader or self.detector.is_known or not forms.find_targets(call):
            return False
        found = describe(module, self._num_classes, next(iter(call.arguments), None))
        if is_better := found.is_known or not (self._model_has_targets or holds_a_known_one(module)):
            self.detector = found
        return is_better

    def target_rules(self) -> TargetRules:
        if self._are_mmdetections:  # stock pipelines leave boxes outside on purpose, and assigners bear empty ones
            return TargetRules(self.detector.head, silent=frozenset({BOX_OUTSIDE_IMAGE.id}))
        return TargetRules(self.detector.head, needs_area=not (self.is_assumed or self.detector.takes_fractions))

    def ground_truth(self, call: Call) -> list[GroundTruth]:
        if not torch.is_grad_enabled():  # validation, in the middle of a step
            return []
        if self.reader:
            return self._ask(self.reader, call)
        if not (targets := forms.find_targets(call, _LEVELS_OF_A_BATCH)):
            return []
        self._model_has_targets, self._are_mmdetections = True, targets.are_mmdetections
        detector = self.detector
        truths = self._read(targets.truths)
        if targets.are_dicts and detector.takes_fractions:
            return [replace(truth, box_format="cxcywh", image_size=None) for truth in truths]
        self.is_assumed = targets.needs_a_known_reader and not detector.is_torchvision
        return [forms.with_fewer_assumptions(truth) for truth in truths] if self.is_assumed else truths

    def drop_objects(self, call: Call, keep: Mapping[int, Mask]) -> Call | None:
        is_known = self.detector.reads_known_fields and not self.reader
        targets = forms.find_targets(call, _LEVELS_OF_A_BATCH) if is_known else None
        if not targets or not all(targets.can_drop(at, rows) for at, rows in keep.items()):
            return None
        old = targets.items
        items = (
            forms.with_only(each, keep[at], may_guess=False) if at in keep else each for at, each in enumerate(old)
        )
        new = type(old)(items)  # type: ignore[call-arg]

        def change(value: Any) -> Any:
            return new if value is old else GO_DEEPER if type(value) in (dict, list, tuple) else value

        return Call(*(rebuilt(each, change, _LEVELS_OF_A_BATCH + 1) for each in call))

    def checks(self) -> Sequence[Check]:
        criteria = CriterionLabels(self._model, screened=self._screened)
        return [_FirstBatchNotes(self), _PlainFormatCheck(self), _FractionsCheck(self), criteria]

    def _read(self, given: Sequence[GroundTruth]) -> list[GroundTruth]:
        truths = on_host(given)
        self._screened.remember(given, truths)
        return truths

    def _ask(self, reader: Reader, call: Call) -> list[GroundTruth]:
        try:
            with torch.no_grad():
                answer = reader(*call.arguments, **call.keywords)
                truths = [answer] if isinstance(answer, GroundTruth) else list(answer or ())
            if strange := [type(each).__name__ for each in truths if not isinstance(each, GroundTruth)]:
                raise TypeError(f"it returned a {strange[0]} in place of a GroundTruth")
            return self._read(truths)
        except Exception as error:
            if is_device_fault(error) or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            self.reader = lambda *_, **__: None
            failed = f"your ground_truth function failed ({type(error).__name__}: {error}) and is now off"
            fix = "make it take the model's own arguments, and return one GroundTruth for each image"
            message = f"ground truth: {failed}; training goes on"
            raise NotChecked(replace(check_broke("ground truth", error), message=message, fix=fix)) from None


class _FirstBatchNotes(Check):
    """Notes what cannot be checked in this loop. It waits until after backward, when a criterion has had its turn."""

    label = "what is not checked"

    def __init__(self, adapter: PlainAdapter) -> None:
        self._adapter = adapter

    def probe(self, step: StepState) -> None:
        if not step.forwards:
            return
        name, head = self._adapter.detector.name, self._adapter.detector.head
        self.skip_until_step = math.inf if step.truths or head or step.number >= 4 else 0
        if not step.truths and head and not self._adapter.reader:
            why = f"no argument of {name} is a list of BoxList, or of dicts with a label for each box"
            step.run.deferred_findings.append(
                not_checked("ground truth", why, "describe your targets with Guard(ground_truth=...)")
            )
        elif head is None and any(truth.labels is not None for truth in step.truths):
            why = f"{name} has no class count that the guard knows"
            step.run.deferred_findings.append(not_checked("labels", why, "pass Guard(num_classes=...)"))


class _PlainFormatCheck(FormatCheck):
    def __init__(self, adapter: PlainAdapter) -> None:
        super().__init__()
        self._adapter, self._has_warned = adapter, False
        self._warnings: list[Finding] = []

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        verdict = super().on_batch(step, call, truths) or ()
        warnings, self._warnings = self._warnings, []
        return [*verdict, *warnings]

    def judge(self, table: Table) -> list[Finding] | None:
        detector, is_ours = self._adapter.detector, not self._adapter.reader
        if finding := check_pooled_format(table, in_pixels=detector.is_torchvision and is_ours):
            return [unless_meant(finding, detector.name) if self._adapter.is_assumed else finding]
        finding = check_background(table) if detector.zero_is_background and is_ours else None
        # More batches may turn the warning into an error, so the pool stays open.
        if finding and (finding.severity == "error" or not self._has_warned):
            self._has_warned, self._warnings = True, [finding]
        return None


class _FractionsCheck(Check):
    label = "the format of the first boxes"

    def __init__(self, adapter: PlainAdapter) -> None:
        self._adapter = adapter
        self._pool: FormatPool[GroundTruth] = FormatPool()

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        def judge(pooled: Sequence[GroundTruth]) -> list[Finding] | None:
            table = table_of(pooled, "the first batches", "records", self._adapter.terms)
            detector = self._adapter.detector
            if not (finding := check_fractions(table, detector.name)):
                return None
            why = f"{detector.name} may convert the boxes itself"
            return [as_warning(finding, why) if detector.may_convert_boxes else finding]

        self.skip_until_step = 0 if self._pool.is_open else math.inf
        # As "xyxy", the table holds the numbers as they are.
        stored = [replace(each, image=None, box_format="xyxy") for each in truths if each.box_format == "cxcywh"]
        return self._pool.add(stored, judge) if stored and not self._adapter.reader else None
