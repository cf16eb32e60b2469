"""What a run has lost and warned of, on this rank and in all: the counts, the run record and the closing summary."""

import socket
from pathlib import Path

import numpy as np
from msgspec.structs import astuple, replace
from numpy.typing import NDArray

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.words import command, counted, listed
from d2_ddp_guard.dist.job import Job
from d2_ddp_guard.step.checks.balance import Balance
from d2_ddp_guard.step.history import History
from d2_ddp_guard.stored.runs import Counts, Run, write_run


class Account:
    """A rider in the step's vote. Counts travel only in a step in which some have changed."""

    def __init__(self, job: Job, history: History, balance: Balance) -> None:
        self.counts, self.totals = Counts(), Counts()
        self.lost_files: list[str] = []
        self.warnings: set[str] = set()
        """The rules that any rank has warned of."""
        self.device = "cpu"
        self._job, self._history, self._balance = job, history, balance
        self._shared = Counts()
        self._findings_seen = 0

    def ballot(self) -> NDArray[np.int64]:
        has_news = len(self._job.reporter.findings) > self._findings_seen
        return np.array([self.counts != self._shared, has_news], dtype=np.int64)

    def settle(self, tally: NDArray[np.int64]) -> list[Finding]:
        """Collective."""
        ranks = self._job.ranks
        if tally[0]:
            self._shared = replace(self.counts)
            self.totals = Counts(*ranks.total(astuple(self.counts)))
        self.totals.skipped_steps = self.counts.skipped_steps  # all ranks skip together
        if tally[1]:
            self._findings_seen = len(self._job.reporter.findings)
            self.warnings.update(
                *(rules for _, rules in ranks.group_by_value(sorted(self._own_warnings() - self.warnings)))
            )
        return []

    def close(self, finished: bool) -> None:
        """From any thread."""
        job, load = self._job, self._balance.load()
        if not job.progress.steps:
            return
        if finished and job.ranks.rank == job.ranks.members[0]:
            terminal.say(*self._summary(job.output_dir))
        if job.output_dir:
            run = Run(
                rank=job.ranks.rank,
                ranks=job.ranks.size,
                host=socket.gethostname(),
                device=self.device,
                ended="finished" if finished else "stopped",
                iteration=job.progress.iteration,
                steps=job.progress.steps,
                counts=self.counts,
                data_seconds=load.data,
                compute_seconds=load.compute,
                peak_memory=load.memory,
                lost_files=self.lost_files,
                history=list(self._history.steps),
            )
            write_run(job.output_dir, run)

    def _own_warnings(self) -> set[str]:
        return {each.rule for each in self._job.reporter.findings if each.severity == "warning"}

    def _summary(self, output_dir: Path | None) -> list[str]:
        losses = {
            "step": (self.counts.skipped_steps, "skipped"),
            "object": (self.totals.dropped_objects, "dropped"),
            "unreadable image": (self.totals.replaced_images, "replaced"),
        }
        lost = [f"{counted(count, what)} {how}" for what, (count, how) in losses.items() if count]
        warnings = sorted(self.warnings | self._own_warnings())
        summary = (
            f"finished {counted(self._job.progress.steps, 'step')} on {counted(self._job.ranks.size, 'rank')}: "
            f"{', '.join(lost) or 'nothing skipped or dropped'}; "
            f"{f'warnings: {listed(warnings, 10)}' if warnings else 'no warning'}"
        )
        return [summary, f"see them with: {command('report', output_dir)}"] if warnings and output_dir else [summary]
