"""Screens each batch on its way into the model, for every adapter."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from d2_ddp_guard.core import Tag, errors_in
from d2_ddp_guard.data import Fault, Mask
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, GEOMETRY_RULES
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.step.adapter import SampleFindings, TargetRules
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.ground_truth import GroundTruth, check_truth, is_unsafe, rows_without
from d2_ddp_guard.step.policy import SamplePolicy
from d2_ddp_guard.step.state import StepState


class BatchScreen:
    """Checks each batch's ground truth before the forward pass, and drops or stops on the objects that are unsafe."""

    label = "ground truth"

    def __init__(self, job: Job, runner: Runner, lost_files: list[str]) -> None:
        self._job, self._runner, self._policy = job, runner, SamplePolicy(lost_files)
        self._settled: frozenset[str] = frozenset()

    def __call__(self, step: StepState, call: Call) -> Call:
        """Returns what the model is to get: `call` itself, unless objects were dropped."""
        runner, settings, first = self._runner, step.run.settings, len(step.truths)
        earlier: Mapping[int, SampleFindings] = {}
        if "take_findings" in runner.adapters_methods:
            call, earlier = runner.ask("take_findings", call)
        if truths := runner.ask("ground_truth", call):
            record_truths(step, truths, first)
            step.pixels += sum(map(_pixels, truths))
            self._policy.count(len(truths), sum([len(truth.boxes) for truth in truths]))
        if step.images:
            self._job.progress.note_batch(step.images)
        if findings := runner.run("on_batch", step, call, truths, has_truths=bool(truths), reports=False):
            if any(each.rule in (BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id) for each in findings):
                self._settled = GEOMETRY_RULES  # what else is wrong with the boxes follows from their format
            runner.report(step, findings)

        if not truths:
            return call
        rules, faults = runner.ask("target_rules"), {}
        for at, truth in enumerate(truths):
            if (found := self._faults_of(step, truth, rules, first + at)) or at in earlier:
                faults[at] = found
        if not faults:
            return call

        unsafe = {
            at: [each for each in found if is_unsafe(each, rules.needs_area) and settings.may_act_on(each.finding)]
            for at, found in faults.items()
        }
        lost = [at for at in faults if unsafe[at] or (at in earlier and earlier[at].dropped)]
        keep = {at: rows_without(unsafe[at]) & np.ones(len(truths[at].boxes), dtype=bool) for at in lost}
        mended = runner.ask("drop_objects", call, keep) if keep else None
        if mended is None and (to_skip := self._to_be_skipped(step, call, unsafe, keep)):
            return to_skip
        # If nothing can be dropped, each fault keeps its own severity: an error stops, and a warning goes on.
        is_dropped = mended is not None or settings.on_bad_sample == "stop"
        for at, found in faults.items():
            dropped = unsafe[at] if is_dropped else []
            for finding, key in self._policy.judge(step, found, dropped, earlier.get(at) or SampleFindings()):
                if errors := errors_in(located := step.locate([finding])):
                    self._job.stop(errors)
                self._job.reporter.report_recurring(located[0], key)
        if mended is not None:
            record_truths(step, runner.ask("ground_truth", mended), first)
        return mended or call

    def _to_be_skipped(
        self, step: StepState, call: Call, unsafe: Mapping[int, list[Fault]], keep: Mapping[int, Mask]
    ) -> Call | None:
        """Under `recover`, returns a call that gets the loop through a step whose objects would stop the run."""
        findings = [each.finding for found in unsafe.values() for each in found]
        step.unsafe = (findings[0], keep) if findings else step.unsafe
        settings, errors = step.run.settings, errors_in(findings)
        is_wanted = settings.recovers and settings.on_bad_sample == "drop" and step.number > 1
        if not (errors and is_wanted and torch.is_grad_enabled() and step.model.training):
            return None
        if harmless := self._runner.ask("without_objects", call, keep):
            step.fault = step.fault or replace(errors[0], tags=Tag.BLAMES_THE_BATCH)
        return harmless  # type: ignore[no-any-return]

    def _faults_of(self, step: StepState, truth: GroundTruth, rules: TargetRules, index: int) -> list[Fault]:
        found = check_truth(truth, rules.head, rules.sample_name.format(index=index), step.run.adapter.terms)
        return found and [fault for fault in found if fault.finding.rule not in self._settled | rules.silent]


def record_truths(step: StepState, truths: Sequence[GroundTruth], first: int) -> None:
    """Stores `truths` in the step from the index `first` on, and keeps any image names that the user has given."""
    if step.images[first:] == _names(step.truths[first:]) and len(step.images) == len(step.truths):
        step.images[first:] = _names(truths)
    step.truths[first:] = truths


def _names(truths: Sequence[GroundTruth]) -> list[dict[str, object]]:
    return [{"file_name": truth.file_name, "image_id": truth.image_id} for truth in truths]


def _pixels(truth: GroundTruth) -> int:
    return int(math.prod(getattr(truth.image, "shape", (0,))[-2:] if truth.image_size is None else truth.image_size))
