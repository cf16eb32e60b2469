"""What becomes of the faults in a sample: a report, a dropped object, or a stop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.step.budget import DropBudget
from d2_ddp_guard.step.samples import is_unsafe

if TYPE_CHECKING:
    from d2_ddp_guard.engine.guard import Guard


class SamplePolicy:
    def __init__(self, guard: "Guard", reword: Callable[[Finding], Finding] = lambda finding: finding) -> None:
        self.budget = DropBudget()
        self._guard, self._reword = guard, reword

    def judge(
        self,
        faults: Sequence[Fault],
        objects: int,
        *,
        familiar: bool,
        can_drop: bool = True,
        kept: Sequence[Finding] = (),
        dropped: Sequence[Finding] = (),
    ) -> list[Fault]:
        """Reports the `faults` among a sample's `objects`, and returns those that the caller must now drop.

        A model that is not `familiar` may well bear an empty box. `kept` and `dropped` were found before
        the sample was made.
        """
        settings = self._guard.settings
        self.budget.seen += objects + sum(finding.count for finding in dropped)
        if not (faults or kept or dropped):
            return []
        unsafe = [fault for fault in faults if is_unsafe(fault, familiar) and settings.may_act_on(fault.finding)]
        if not can_drop and settings.on_bad_sample == "drop":
            unsafe = []  # each keeps its own severity: an error stops, and a warning goes on
        dropped = [*dropped, *(fault.finding for fault in unsafe)]
        kept = [*kept, *(fault.finding for fault in faults if fault.finding not in dropped)]
        self._report([*settings.apply_policy(kept), *map(self._absorb, dropped)])
        return unsafe

    def report(self, findings: Sequence[Finding]) -> None:
        """For what no dropped object can mend."""
        self._report(self._guard.settings.apply_policy(findings))

    def _absorb(self, finding: Finding) -> Finding:
        settings = self._guard.settings
        before_any_update = self._guard.job.progress.steps <= 1 and finding.severity == "error"
        if settings.on_bad_sample == "stop" or finding.rule in settings.stop or before_any_update:
            return replace(finding, severity="error")
        spent = self.budget.spend(finding)
        if spent.severity != "error":
            self._guard.counts.dropped_objects += finding.count
        return spent

    def _report(self, findings: Sequence[Finding]) -> None:
        findings = self._guard.locate([self._reword(finding) for finding in findings])
        if errors := errors_in(findings):
            self._guard.job.stop(errors)
        for finding in findings:
            self._guard.job.reporter.report_recurring(finding)
