"""Finds the targets of a plain loop, at the model or at its criterion, or asks the user's function for them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from d2_ddp_guard.core import PLAIN_LOOP, NotChecked, SettingsError, Vocabulary, check_broke, not_checked
from d2_ddp_guard.data import Head, Mask
from d2_ddp_guard.data.rules.boxes import BOX_OUTSIDE_IMAGE
from d2_ddp_guard.pytorch.walk import into_containers, rebuilt
from d2_ddp_guard.runtime.symptoms import is_device_fault
from d2_ddp_guard.step.adapter import Adapter, TargetRules
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.ground_truth import GroundTruth, on_host
from d2_ddp_guard.step.plain import forms
from d2_ddp_guard.step.plain.arrays import ArrayReader, Arrays, find_arrays
from d2_ddp_guard.step.plain.class_count import LikelyCountCheck, likely_head
from d2_ddp_guard.step.plain.criteria import CriterionLabels, ScreenedTargets
from d2_ddp_guard.step.plain.datasets import DatasetListing, check_datasets
from d2_ddp_guard.step.plain.detectors import as_configured, describe, head_of_criterion, holds_a_known_one
from d2_ddp_guard.step.plain.feed import expect_held
from d2_ddp_guard.step.plain.formats import FractionsCheck, Knowledge, PixelFormatCheck
from d2_ddp_guard.step.plain.loaded import LoadedTargets, with_loaded_ids
from d2_ddp_guard.step.rules.held import FORMAT_RULES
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

    def __init__(self, model: torch.nn.Module, hints: UsersHints, terms: Vocabulary = PLAIN_LOOP) -> None:
        self.terms = terms
        self.detector, self.reader = describe(model, hints.num_classes), hints.reader
        self._is_assumed = False
        """The last targets went to a module that may read them in a way of its own."""
        self._are_arrays = False
        """The last targets were arrays for a whole batch."""
        self._model, self._num_classes = model, hints.num_classes
        self._model_has_targets = self._are_mmdetections = self._is_format_reported = False
        self._listed = DatasetListing()
        self._screened = ScreenedTargets()
        self._arrays, self._loaded = ArrayReader(), LoadedTargets()

    def check_dataset(self, dataset: Any, preflight: Any) -> None:
        if self.reader:
            return
        facts = check_datasets(dataset, self.terms)
        self.has_checked_the_dataset, self.has_fixed_order = facts.is_whole, facts.is_sorted_by_shape
        self._is_format_reported = any(each.rule in FORMAT_RULES for each in facts.findings)
        preflight.report(facts.findings)
        if facts.is_whole:
            preflight.run("what reaches the model", expect_held, preflight.feed, facts.held)

    def name_images_from(self, dataset: Any) -> None:
        self._listed = DatasetListing(dataset)

    def file_of(self, image_id: Any) -> Any:
        return self._listed.file_of(image_id) if isinstance(image_id, (int, str)) else None

    def mixes_images(self) -> bool:
        return self._listed.are_mixed

    def expects_consumer(self, call: Call) -> bool:
        if self.reader or self.detector.is_known or not forms.find_targets(call, _LEVELS_OF_A_BATCH):
            return False
        return not forms.find_targets(call) or holds_a_known_one(self._model)

    def takes_consumer(self, module: torch.nn.Module, call: Call) -> bool:
        if self.reader or self.detector.is_known or not forms.find_targets(call):
            return False
        found = describe(module, self._num_classes, next(iter(call.arguments), None))
        if found.head and head_of_criterion(module):
            found = replace(found, head=as_configured(found.head, self._model))
        if is_better := found.is_known or not (self._model_has_targets or holds_a_known_one(self._model)):
            self.detector = found
        return is_better

    def has_read(self, call: Call) -> bool:
        targets = forms.find_targets(call)
        return targets is not None and self._screened.are_same(targets.truths)

    def target_rules(self) -> TargetRules:
        if self._are_mmdetections:  # stock pipelines leave boxes outside on purpose, and assigners bear empty ones
            return TargetRules(self.detector.head, silent=frozenset({BOX_OUTSIDE_IMAGE.id}))
        if self._are_arrays:  # their classes may be numbered from 1, so any count is only a likely one
            return TargetRules()
        return TargetRules(self.detector.head, needs_area=not (self._is_assumed or self.detector.takes_fractions))

    def ground_truth(self, call: Call) -> list[GroundTruth]:
        if not torch.is_grad_enabled():  # validation, in the middle of a step
            return []
        if self.reader:
            return self._ask(self.reader, call)
        has_only_images = len(call.arguments) == 1 and not call.keywords and isinstance(call.arguments[0], torch.Tensor)
        if has_only_images or not (targets := forms.find_targets(call, _LEVELS_OF_A_BATCH)):
            if self._arrays.is_off:
                return []
            arrays = (None if has_only_images else find_arrays(call.as_mapping())) or self._loaded.take(call)
            return self._read_arrays(arrays) if arrays else []
        self._model_has_targets, self._are_mmdetections, self._are_arrays = True, targets.are_mmdetections, False
        detector = self.detector
        truths = self._read(targets.truths)
        self._is_assumed = targets.needs_a_known_reader and not detector.is_torchvision
        if targets.are_dicts and detector.takes_fractions:
            self._is_assumed = False
            return [replace(truth, box_format="cxcywh", image_size=None) for truth in truths]
        return [forms.with_fewer_assumptions(truth) for truth in truths] if self._is_assumed else truths

    def drop_objects(self, call: Call, keep: Mapping[int, Mask]) -> Call | None:
        is_known = self.detector.reads_known_fields and not self.reader
        return self._with_only(call, keep, may_guess=False) if is_known else None

    def without_objects(self, call: Call, keep: Mapping[int, Mask]) -> Call | None:
        return None if self.reader else self._with_only(call, keep, may_guess=True)

    @staticmethod
    def _with_only(call: Call, keep: Mapping[int, Mask], *, may_guess: bool) -> Call | None:
        targets = forms.find_targets(call, _LEVELS_OF_A_BATCH)
        if not targets or not all(targets.can_drop(at, rows) for at, rows in keep.items()):
            return None
        old = targets.items
        items = (
            forms.with_only(each, keep[at], may_guess=may_guess) if at in keep else each for at, each in enumerate(old)
        )
        new = type(old)(items)  # type: ignore[call-arg]

        def change(value: Any) -> Any:
            return new if value is old else into_containers(value)

        return Call(*(rebuilt(each, change, _LEVELS_OF_A_BATCH + 1) for each in call))

    def checks(self) -> Sequence[Check]:
        criteria = CriterionLabels(self._model, screened=self._screened)
        counts = LikelyCountCheck(
            lambda: None if self.target_rules().head else self.likely_head,
            self._has_arrays,
            lambda: self._listed.class_count,
        )
        return [_FirstBatchNotes(self), PixelFormatCheck(self._known), FractionsCheck(self._known), counts, criteria]

    @cached_property
    def likely_head(self) -> Head | None:
        """The class count that labels probably have to fit. YOLO's trainers set it only after they wrap the model."""
        return self.detector.head or likely_head(self._model)

    def compared_count(self) -> int | None:
        head = self.likely_head if self._are_arrays else self.detector.head
        return head.count if head else None

    def _has_arrays(self) -> bool:
        return self._are_arrays

    def _known(self) -> Knowledge:
        return Knowledge(self.detector, bool(self.reader), self._is_assumed, self._is_format_reported)

    def _read_arrays(self, arrays: Arrays) -> list[GroundTruth]:
        """Returns the ground truth of each image, from targets that are arrays for the whole batch."""
        truths = self._arrays.read(arrays)
        self._are_arrays = self._is_assumed = bool(truths)
        is_unnamed = truths and truths[0].file_name is None and self._listed.coco_images
        return with_loaded_ids(truths, self._arrays, self._listed.coco_images) if is_unnamed else truths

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
            why = f"no argument of {name} holds targets in a form that the guard knows"
            fix = "" if self._adapter.terms.is_unedited else "describe your targets with Guard(ground_truth=...)"
            step.run.deferred_findings.append(not_checked("ground truth", why, fix))
        elif not self._adapter.compared_count() and any(truth.labels is not None for truth in step.truths):
            why = f"the guard cannot find the number of classes of {name}"
            fix = "" if self._adapter.terms.is_unedited else "pass Guard(num_classes=...)"
            step.run.deferred_findings.append(not_checked("labels", why, fix))
