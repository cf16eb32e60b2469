"""Counts what a run has lost and warned of, and writes the run record and the closing summary."""

import socket
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import astuple, replace

from d2_ddp_guard.core import command, counted, listed, terminal
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.rules.failures import caught_by_the_script
from d2_ddp_guard.engine.coverage import Coverage
from d2_ddp_guard.engine.recording.recorder import Recorder
from d2_ddp_guard.engine.waiting import WaitCheck
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.checks.balance import BalanceCheck
from d2_ddp_guard.step.rules.recovery import summary_of
from d2_ddp_guard.step.state import RunState, StepState
from d2_ddp_guard.stored.runs import Counts, Run, write_run


class RunStats(Check):
    """Sums the ranks' counts, in a step in which some have changed. The job keeps this, so it holds no model."""

    label, ballot_width = "the run's totals", 2
    ignores_empty_tallies = True

    def __init__(self, job: Job, run: RunState) -> None:
        self.counts, self._totals, self.balance = run.counts, Counts(), BalanceCheck()
        self.warnings: set[str] = set()
        """The rules that any rank has warned of."""
        self.device, self.coverage = "cpu", Coverage(job.reporter.findings, job.comm)
        self._job, self._history, self._lost_files = job, run.history, run.lost_files
        self._feed = run.feed
        self.waiting = WaitCheck(job)
        self.recorder = Recorder(job, run.history, run.recoveries)
        self._recoveries = run.recoveries
        self._shared = Counts()
        self._findings_seen = 0
        job.on_end = self.close

    @property
    def totals(self) -> Counts:
        """The sums over all ranks, as of the last vote."""
        self._totals.skipped_steps = self.counts.skipped_steps  # all ranks skip together
        return self._totals

    def ballot(self, step: StepState) -> Sequence[int]:
        return [self.counts != self._shared, len(self._job.reporter.findings) > self._findings_seen]

    def settle(self, step: StepState, tally: Sequence[int]) -> None:
        comm = step.run.comm
        if tally[0]:
            self._shared = replace(self.counts)
            self._totals = Counts(*comm.total(astuple(self.counts)))
        if tally[1]:
            self._findings_seen = len(self._job.reporter.findings)
            own = sorted(self._own_warnings() - self.warnings)
            self.warnings.update(comm.compare(own, lambda news: [rule for _, rules in news for rule in rules]))

    def close(self, how: str) -> None:
        """Prints the summary and writes the run record. Any thread may call it."""
        job, load = self._job, self.balance.load()
        if not job.progress.steps:
            return
        self.waiting.close()
        if how != "stopped" and job.progress.exception:
            for finding in job.settings.apply_policy([caught_by_the_script(job.progress.exception)]):
                job.reporter.report(finding)
        if how == "finished" and (job.progress.exception or job.progress.awaits_backward):
            how = "exited"
        if how != "stopped" and job.comm.is_first:
            terminal.say(*self._summary(job.reporter.output_dir, has_finished=how == "finished"))
        if job.reporter.output_dir:
            run = Run(
                rank=job.comm.rank,
                ranks=job.comm.size,
                host=socket.gethostname(),
                device=self.device,
                ended=how,
                iteration=job.progress.iteration,
                steps=job.progress.steps,
                counts=self.counts,
                data_seconds=load.data,
                compute_seconds=load.compute,
                peak_memory=load.memory,
                lost_files=self._lost_files,
                history=list(self._history.steps),
                recoveries=self._recoveries,
            )
            write_run(job.reporter.output_dir, run)
            self.recorder.close()

    def warned_of(self) -> set[str]:
        """Returns the rules that this rank has warned of, or any rank up to the last vote."""
        return self.warnings | self._own_warnings() if self._job.reporter.findings else self.warnings

    def _own_warnings(self) -> set[str]:
        return {each.rule for each in self._job.reporter.findings if each.severity == "warning"}

    def _early_ending(self, steps: str) -> str:
        if self._job.progress.exception:
            return f"training ended on an exception, in the last of {steps}"
        if self._job.progress.awaits_backward:
            return f"training ended between a forward pass and its update, after {steps}"
        return f"the script exited after {steps}"

    def _summary(self, output_dir: Path | None, *, has_finished: bool) -> list[str]:
        losses = {
            "step": (self.counts.skipped_steps, "skipped"),
            "object": (self.totals.dropped_objects, "dropped"),
            "unreadable image": (self.totals.replaced_images, "replaced"),
        }
        lost = [f"{counted(count, what)} {how}" for what, (count, how) in losses.items() if count]
        lost += filter(None, [self._feed.lost_in_words(self._job.comm.rank if self._job.comm.size > 1 else None)])
        warnings = sorted(self.warned_of())
        steps = f"{counted(self._job.progress.steps, 'step')} on {counted(self._job.comm.size, 'rank')}"
        told = [", ".join(lost), f"warnings: {listed(warnings, 10)}" if warnings else ""]
        if has_finished:
            summary = f"finished {steps}: {told[0] or 'nothing skipped or dropped'}; {told[1] or 'no warning'}"
        else:
            summary = "; ".join(filter(None, [self._early_ending(steps), *told]))
        summary = "; ".join(filter(None, [summary, self.coverage.closing()]))
        lines = [summary, *summary_of(self._recoveries)]
        return [*lines, f"see them with: {command('report', output_dir)}"] if warnings and output_dir else lines
