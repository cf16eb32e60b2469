"""Screens each batch on its way into the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.d2 import samples
from d2_ddp_guard.d2.mapper import REMARKS_KEY, Remarks
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.step.budget import DropBudget
from d2_ddp_guard.step.guard import Guard


class BatchScreen:
    def __init__(self, guard: Guard, head: Head | None, *, familiar: bool) -> None:
        """A model that is not `familiar` may well bear an empty box."""
        self._guard, self._head, self._familiar = guard, head, familiar
        self._budget = DropBudget()
        self._spare: Any = None

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A forward pre-hook: the model's new arguments, or None to leave them as they are."""
        batch = arguments[0] if arguments else None
        if not isinstance(batch, (list, tuple)) or not all(isinstance(sample, Mapping) for sample in batch):
            why = "the model's input is not a list of dicts"
            self._guard.job.report([not_checked("ground truth", why)], on_every_rank=True)
            return None
        self._guard.images += [{key: sample.get(key) for key in ("file_name", "image_id")} for sample in batch]
        self._guard.pixels += sum(math.prod(getattr(sample.get("image"), "shape", (0,))[-2:]) for sample in batch)
        screened = [self._screen(sample) for sample in batch]
        sound = [new for new, _ in screened if _object_count(new)]
        self._spare = dict(sound[-1]) if sound else self._spare
        if all(new is old for (new, _), old in zip(screened, batch, strict=True)):
            return None
        # An image that lost all its objects would train them as background, and crashes some heads.
        return ([dict(self._spare) if emptied and self._spare else new for new, emptied in screened], *arguments[1:])

    def _screen(self, sample: Mapping[str, Any]) -> tuple[Any, bool]:
        """The sample to train on, and whether the guard took its last object."""
        remarks = Remarks()
        if REMARKS_KEY in sample:
            sample = dict(sample)
            remarks = sample.pop(REMARKS_KEY)
        self._budget.seen += _object_count(sample) + sum(finding.count for finding in remarks.dropped)
        faults = samples.check_sample(sample, self._head)
        may_act_on = self._guard.settings.may_act_on
        unsafe = [fault for fault in faults if samples.is_unsafe(fault, self._familiar) and may_act_on(fault.finding)]
        dropped = [*remarks.dropped, *(fault.finding for fault in unsafe)]
        kept = [*remarks.kept, *(fault.finding for fault in faults if fault.finding not in dropped)]
        self._report([*self._guard.settings.apply_policy(kept), *map(self._absorb, dropped)])
        if unsafe:
            sample = samples.without_objects(sample, unsafe)
        return sample, bool(dropped) and not _object_count(sample)

    def _absorb(self, finding: Finding) -> Finding:
        settings = self._guard.settings
        before_any_update = self._guard.job.progress.steps <= 1 and finding.severity == "error"
        if settings.on_bad_sample == "stop" or finding.rule in settings.stop or before_any_update:
            return replace(finding, severity="error")
        return self._budget.spend(finding)

    def _report(self, findings: Sequence[Finding]) -> None:
        findings = self._guard.locate(findings)
        if errors := errors_in(findings):
            self._guard.job.stop(errors)
        for finding in findings:
            self._guard.job.reporter.report_recurring(finding)


def _object_count(sample: Any) -> int:
    instances = samples.instances_in(sample)
    return 0 if instances is None else len(instances)
