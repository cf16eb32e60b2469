"""Everything that ranks compare in a step, carried by one vote."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.dist.job import Job
from d2_ddp_guard.dist.rules.agreement import compare
from d2_ddp_guard.step.checks.balance import Balance
from d2_ddp_guard.step.checks.drift import DriftCheck
from d2_ddp_guard.step.checks.loss_names import LossNames
from d2_ddp_guard.step.probes import Probes


class Rider(Protocol):
    """A part of the vote. Its ballot has the same length on every rank, and it settles on all alike."""

    def ballot(self) -> NDArray[np.int64]: ...

    def settle(self, tally: NDArray[np.int64]) -> list[Finding]: ...


class Peers:
    def __init__(self, job: Job) -> None:
        self.loss_names = LossNames(job.ranks)
        self._job = job
        self.balance = Balance(job.ranks)
        self.riders: list[Rider] = [self.loss_names]
        """Those that ride whatever the model is."""
        self.last_iteration: int | None = None
        """Where the loop knows it, so that drift since the last periodic check is not saved unseen."""
        self._of_wrapper: list[Rider] = []
        self._keeper: ReducerController | None = None
        self._drift: DriftCheck | None = None
        self._voted_before = False

    def follow(self, keeper: ReducerController | None) -> None:
        """A wrapper on another group of ranks votes there, by itself."""
        self._keeper, self._drift, self._of_wrapper = keeper, None, []
        if keeper and keeper.ranks is self._job.ranks:
            self._drift = DriftCheck(lambda: keeper.usage.parameters, self._job)
            self._of_wrapper = [keeper, self._drift]

    def begin_step(self) -> None:
        if self._drift:
            self._drift.begin_step(self._job.progress.iteration == self.last_iteration)

    def probe(self, probes: Probes) -> None:
        if self._drift:
            self._job.check("drift", self._drift.probe, probes)

    def vote(self, errors: Sequence[Finding], pixels: float) -> None:
        """Collective, after backward. Raises on every rank if any has `errors`, or if they differ gravely."""
        job, progress, riders = self._job, self._job.progress, [*self.riders, *self._of_wrapper]
        ballots = [rider.ballot() for rider in riders]
        tally = job.vote(errors, np.concatenate(ballots))
        findings, start = [], 0
        for rider, ballot in zip(riders, ballots, strict=True):
            findings += rider.settle(tally[start : start + len(ballot)])
            start += len(ballot)
        if not self._voted_before:
            self._voted_before = True
            findings += compare(job.ranks.group_by_value({"resume iteration": str(progress.iteration)}))
        # What follows a rank's own gradients is waiting for the others'.
        own_end = self._keeper.watch.own_gradients_at if self._keeper else 0.0
        findings += self.balance.add(*progress.seconds_until(own_end), pixels)
        if findings:
            job.report([replace(each, iteration=progress.iteration) for each in findings], on_every_rank=True)
