"""Screens each batch on its way into the model."""

import math
from collections.abc import Mapping
from typing import Any

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.engine.guard import Call, Guard
from d2_ddp_guard.integrations.d2.loading import samples
from d2_ddp_guard.integrations.d2.loading.mapper import REMARKS_KEY, SampleFindings
from d2_ddp_guard.integrations.d2.step.first_samples import FirstSamples
from d2_ddp_guard.step.budget import ImageBudget
from d2_ddp_guard.step.policy import SamplePolicy
from d2_ddp_guard.step.samples import check_truth


class BatchScreen:
    def __init__(self, guard: Guard, head: Head | None, *, familiar: bool, stock: bool = False) -> None:
        """A model that is not `familiar` may well bear an empty box. A `stock` one takes XYXY in pixels."""
        self._guard, self._head, self._familiar = guard, head, familiar
        self._triage = SamplePolicy(guard)
        self._images = ImageBudget(files=guard.account.lost_files)
        self._spare: Any = None
        self._first_samples = FirstSamples() if stock else None

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call | None:
        """The model's new arguments, or None to leave them as they are."""
        guard, batch = self._guard, arguments[0] if arguments else None
        if not isinstance(batch, (list, tuple)) or not all(isinstance(sample, Mapping) for sample in batch):
            why = "the model's input is not a list of dicts"
            guard.job.report([not_checked("ground truth", why)], on_every_rank=True)
            return None
        first = len(guard.truths)
        self._record(batch, first)
        self._images.seen += len(batch)
        guard.pixels += sum(math.prod(getattr(sample.get("image"), "shape", (0,))[-2:]) for sample in batch)
        if self._first_samples and (findings := self._first_samples.add(batch)):
            self._triage.report(findings)
        screened = [self._screen(sample, first + index) for index, sample in enumerate(batch)]
        sound = [new for new, _ in screened if _object_count(new)]
        self._spare = dict(sound[-1]) if sound else self._spare
        if all(new is old for (new, _), old in zip(screened, batch, strict=True)):
            return None
        # An image that lost all its objects would train them as background, and crashes some heads.
        batch = [dict(self._spare) if emptied and self._spare else new for new, emptied in screened]
        self._record(batch, first)
        return (batch, *arguments[1:]), keywords

    def _record(self, batch: Any, first: int) -> None:
        self._guard.images[first:] = [{key: sample.get(key) for key in ("file_name", "image_id")} for sample in batch]
        self._guard.truths[first:] = [samples.truth_of(sample, samples.instances_in(sample)) for sample in batch]

    def _screen(self, sample: Mapping[str, Any], index: int) -> tuple[Any, bool]:
        """The sample to train on, and whether the guard took its last object."""
        remarks = SampleFindings()
        if REMARKS_KEY in sample:
            sample = dict(sample)
            stored = sample.pop(REMARKS_KEY)
            remarks = stored if isinstance(stored, SampleFindings) else remarks  # in a replay, only its fields are left
        for finding in remarks.replaced:
            self._report_replaced(finding)
        truth = self._guard.truths[index]
        faults, count = check_truth(truth, self._head, samples.NAME), len(truth.boxes)
        unsafe = self._triage.judge(faults, count, familiar=self._familiar, kept=remarks.kept, dropped=remarks.dropped)
        if unsafe:
            sample = samples.without_objects(sample, unsafe)
        return sample, bool(unsafe or remarks.dropped) and not _object_count(sample)

    def _report_replaced(self, finding: Finding) -> None:
        job = self._guard.job
        spent, key = self._images.spend(finding)
        (spent,) = self._guard.locate([spent])
        if spent.severity == "error":
            job.stop([spent])
        self._guard.counts.replaced_images += 1
        job.reporter.report_recurring(spent, key)


def _object_count(sample: Any) -> int:
    instances = samples.instances_in(sample)
    return 0 if instances is None else len(instances)
