"""Decides, alike on every rank, whether a step's update is made, skipped, or the end of the run."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.pytorch.finite import not_finite
from d2_ddp_guard.step.budget import SkipBudget
from d2_ddp_guard.step.checks.gradients import Gradients
from d2_ddp_guard.step.rules import losses as rules
from d2_ddp_guard.step.state import Scene

if TYPE_CHECKING:
    from d2_ddp_guard.engine.guard import Guard


class Updates:
    """A gradient that is not finite is only suspect at the vote: a GradScaler, or the loop itself, may yet leave
    the update out. It becomes an error when an optimizer is about to apply it."""

    def __init__(self, guard: "Guard") -> None:
        self.skipping = False
        """All ranks leave out this step's update."""
        self.suspected = False
        """Some rank's gradients were not finite at the last vote."""
        self.scene_of_error: Scene | None = None
        """Under accumulation, the step that spoilt the gradients may be an earlier one."""
        self._guard, self._job = guard, guard.job
        self._budget = SkipBudget()
        self._gradients: Gradients | None = None
        self._suspect: tuple[Finding, Scene] | None = None
        self._wants_skip = self._was_growing = False

    def begin_step(self) -> None:
        self.skipping = self._wants_skip = False

    def receive(self, gradients: Gradients) -> None:
        self._guard.history.current.gradient_norm = gradients.norm
        self._gradients = gradients if gradients.not_finite else None

    def before_vote(self, errors: list[Finding]) -> list[Finding]:
        """This rank's `errors`, without those that a skip absorbs."""
        if self._gradients is None:
            self._suspect = None
        elif not errors:
            if not self.suspected:
                self._suspect = self._finding(self._gradients), self._guard.scene()
            if self._guard.scaler is not None:
                collapse = self._guard.locate(rules.check_scale(self._guard.scaler.get_scale()))
                return self._guard.report_all_but_errors(collapse)  # the scaler skips already
        return self._absorb(errors)

    def ballot(self) -> NDArray[np.int64]:
        ranks = self._job.ranks
        growing = ranks.size - ranks.members.index(ranks.rank) if self._guard.history.is_growing else 0
        return np.array([self._wants_skip, self._gradients is not None, growing], dtype=np.int64)

    def settle(self, tally: NDArray[np.int64]) -> list[Finding]:
        wants_skip, suspected, growing = tally.tolist()
        self.suspected, self._gradients = bool(suspected), None
        if wants_skip:
            self._skip()
        # Of the ranks whose loss grows, the first speaks.
        if growing and not self._was_growing and self._job.ranks.members[-growing] == self._job.ranks.rank:
            history = self._guard.history
            latest = sum(history.current.losses.values())
            finding = rules.loss_growing(history.first_loss or 0.0, latest, self._guard.adapter.rate_key)
            finding = replace(finding, iteration=self._job.progress.iteration)
            if errors := self._guard.report_all_but_errors([finding]):
                self._job.stop(errors)
        self._was_growing = bool(growing)
        return []

    def before_update(self, optimizer: Any) -> None:
        """Collective if gradients are suspected."""
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        # A GradScaler leaves it to a fused optimizer to skip.
        if self.suspected and not self.skipping and not hasattr(optimizer, "found_inf"):
            self._rule_on_suspicion({id(each) for each in parameters})
        if self.skipping:
            self._guard.hook_this_step(_Emptied(optimizer))

    def _rule_on_suspicion(self, updated: set[int]) -> None:
        named = [(name, each.grad) for name, each in self._guard.watch.module.named_parameters() if id(each) in updated]
        if not named:  # another model's optimizer, which only some ranks may have
            return
        names = not_finite(named)
        is_spoilt, has_suspect = self._job.vote(ballot=[bool(names), bool(names and self._suspect)])
        if not is_spoilt:
            return
        errors = []
        if names and (self._suspect or not has_suspect):
            finding, self.scene_of_error = self._suspect or (self._finding(Gradients(0.0, names, False)), None)
            errors = self._absorb(self._guard.report_all_but_errors([finding]))
        if self._job.vote(errors, [self._wants_skip])[0]:
            self._skip()
        self.suspected, self._suspect, self.scene_of_error = False, None, None

    def _finding(self, gradients: Gradients) -> Finding:
        everything = [name for name, _ in self._guard.watch.module.named_parameters()]
        finding = rules.gradients_not_finite(gradients.not_finite, everything, self._guard.history.current.losses)
        if gradients.are_own:
            return self._guard.locate([finding])[0]
        told = "they were seen only after the ranks had averaged them"
        return replace(finding, iteration=self._job.progress.iteration, evidence=[*finding.evidence, told])

    def _absorb(self, errors: list[Finding]) -> list[Finding]:
        settings = self._guard.settings
        if not errors or settings.on_bad_step != "skip":
            return errors
        if not all(rules.is_about_non_finite_values(each) and each.rule not in settings.stop for each in errors):
            return errors
        if self.skipping:
            return []
        judged = [self._budget.judge(each, self._job.progress.steps) for each in errors]
        if errors_in(judged):
            return judged
        self._wants_skip = True
        for finding in judged:
            self._job.reporter.report_recurring(finding, self._budget.key, on_every_rank=finding.rank is None)
        return []

    def _skip(self) -> None:
        if not self.skipping:
            self.skipping = self._guard.history.current.skipped = True
            self._budget.spend(self._job.progress.steps)
            self._guard.counts.skipped_steps += 1
            self._guard.watch.buffers.restore()  # at once, for an EMA or a checkpoint in the same step
        self.suspected, self._suspect = False, None


class _Emptied:
    """An optimizer with no parameters, for one call of `step`. Clipping by value would crash on missing gradients."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._groups = [(group, group["params"]) for group in optimizer.param_groups]
        for group, parameters in self._groups:
            group["params"] = []
            for parameter in parameters:
                parameter.grad = None
        self._hook = optimizer.register_step_post_hook(lambda *_: self._put_back())

    def remove(self) -> None:
        self._put_back()
        self._hook.remove()

    def _put_back(self) -> None:
        for group, parameters in self._groups:
            group["params"] = group["params"] or parameters
        self._groups = []
