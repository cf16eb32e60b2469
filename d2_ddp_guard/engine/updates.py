"""Decides, alike on every rank, whether a step's update is made, skipped, or the end of the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch.optim import Optimizer

from d2_ddp_guard.core import Finding, Settings, Tag, errors_in
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.engine.diagnoser import Diagnoser
from d2_ddp_guard.engine.optimizers import Optimizers, gradients_of, hold_back, may_mend_gradients
from d2_ddp_guard.engine.recovery.remedies import Recoverer
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.trial import UpdateTrial
from d2_ddp_guard.engine.verdicts import Facts, Fault, Verdict, verdict_on
from d2_ddp_guard.pytorch.finite import is_finite, norm_of, not_finite, with_nan_or_plus_inf
from d2_ddp_guard.pytorch.torch_private import never_compiled, register_first_step_post_hook
from d2_ddp_guard.step.policy import FREE_STEPS, SkipBudget
from d2_ddp_guard.step.rules import losses as rules
from d2_ddp_guard.step.state import Gradients, StepState

_MOST_BAD_LOSSES_IN_A_ROW = 25
_DIAGNOSED_SKIPS = 3
_GROWTH_OF_DIVERGED_WEIGHTS = 2.0


@dataclass
class _Suspect:
    """A value that is not finite, kept until it is known whether an optimizer applies it."""

    findings: list[Finding]
    """The cause first, and then its symptoms."""
    step: StepState
    is_unreported_loss: bool = False
    spoils_any_update: bool = False
    """True if more than the gradients is affected, so that they cannot show that the loop has dealt with it."""


class UpdateGate:
    """Lets each update pass, skips it, or stops the run before it.

    A loss or a gradient that is not finite is only suspect at the vote: a GradScaler, or the loop itself, may yet
    leave the update out. It becomes an error when an optimizer is about to apply it. An optimizer that may mend it
    is allowed to try, and its update is taken back if it does not.
    """

    BALLOT_WIDTH = 3

    def __init__(
        self, job: Job, runner: Runner, diagnoser: Diagnoser, optimizers: Optimizers, recoverer: Recoverer
    ) -> None:
        self._job, self._runner, self._diagnoser, self._optimizers = job, runner, diagnoser, optimizers
        self._recoverer = recoverer
        self._budget = SkipBudget()
        self._diagnoses_left = _DIAGNOSED_SKIPS
        self._suspect: _Suspect | None = None
        self._any_suspect = self._wants_skip = False
        self._bad_losses_in_a_row = 0
        self._trial: UpdateTrial | None = None
        self._has_noted_range_test = False

    def judge(self, step: StepState, findings: list[Finding], *, passed_over: bool) -> list[Finding]:
        """Returns the errors among this rank's `findings` that cannot wait for the update, and that no skip absorbs.

        `passed_over` says that the loop has computed a loss, and run no backward pass for it.
        """
        if step.run.recovers and (fault := self._take_fault(step)):
            return self._skip_or_keep(step, [fault])
        bad_gradients = step.gradients if step.gradients and step.gradients.not_finite else None
        if not (findings or bad_gradients or self._suspect):
            if step.losses:
                self._bad_losses_in_a_row = 0
            return []
        # What comes after the first error in a step is its symptom.
        places = (at for at, each in enumerate(findings) if errors_in(step.run.settings.apply_policy([each])))
        first = next(places, len(findings))
        errors, faults = self._job.errors_among(findings[: first + 1], recurring=True), findings[first:]
        facts = self._facts_of(step, errors, faults, passed_over=passed_over)
        verdict = verdict_on(facts)
        if step.losses and verdict is not Verdict.LET_DIVERGE:
            counts = facts.fault is Fault.BAD_LOSS and not facts.gradients_are_finite
            self._bad_losses_in_a_row = self._bad_losses_in_a_row + 1 if counts else 0
        match verdict:
            case Verdict.LET_DIVERGE:  # the test may end here, and the next update must then stop
                self._suspect = _Suspect(faults, step, spoils_any_update=not bad_gradients)
                return []
            case Verdict.HARMLESS:
                self.warn_of_suspect()
                return self._job.errors_among([rules.without_effect(errors[0])], recurring=True)
            case Verdict.PASSED_OVER | Verdict.WAIT_FOR_UPDATE:
                self.warn_of_suspect()
                if lasting := self._judge_persistence(step, errors[0]):
                    return lasting
                self._suspect_the_loss(step, faults, is_passed_over=verdict is Verdict.PASSED_OVER)
                errors = []
            case _ if not bad_gradients and self._suspect and self._suspect.step is not step:
                self.warn_of_suspect()  # the loop has dropped the earlier step's gradients
                self._suspect = None
        if bad_gradients and not errors:
            self._suspect = self._suspect or _Suspect([_bad_gradients(step, bad_gradients)], step)
            if step.run.setup.scaler is not None:  # it skips the update by itself
                return self._job.errors_among(step.locate(rules.check_scale(bad_gradients.scale)), recurring=True)
        return self._skip_or_keep(step, errors)

    def ballot(self, step: StepState) -> list[int]:
        """Returns whether this rank wants to skip the step, whether it has a suspect, and whether it has a remedy."""
        has_remedy = step.run.recovers and self._recoverer.has_proposal
        return [self._wants_skip, self._suspect is not None, has_remedy]

    def settle(self, step: StepState, tally: Sequence[int]) -> None:
        """Takes the tally of `ballot`: if any rank wants to skip, all do, and any rank's suspect concerns all."""
        wants_skip, self._any_suspect, has_remedy = map(bool, tally)
        if has_remedy:
            self._recoverer.settle(step)
        if wants_skip:
            self._skip(step)
        if wants_skip or self._any_suspect:
            self._optimizers.make_sure_of(step.run.model, step.undo)

    def judge_rise(self, step: StepState) -> None:
        """Skips the update if the ranks roll back from a loss that has stayed high. It is collective."""
        if self._recoverer.judge_rise(step):
            self._skip(step)
            self._optimizers.make_sure_of(step.run.model, step.undo)

    def before_update(self, step: StepState, optimizer: Optimizer, *, is_the_models: bool) -> None:
        """Rules on a suspect that this update would apply, which is collective, and holds a skipped update back."""
        # A GradScaler leaves it to a fused optimizer to skip.
        if self._any_suspect and is_the_models and not step.skipping and not hasattr(optimizer, "found_inf"):
            if self._lets_diverge(step):
                self._any_suspect, self._suspect = False, None
            elif not (self._trial and self._trial.optimizer is optimizer):  # else a subclass calls its base's `step`
                self._try_or_rule(step, optimizer)
        if step.skipping and (is_the_models or not all(map(is_finite, gradients_of(optimizer)))):
            hold_back(optimizer, step.undo)

    def discard(self, step: StepState) -> None:
        """Drops a skipped step's gradients, so that no later step adds to them."""
        self._runner.run("undo", step)
        self._recoverer.after_skip(step)
        for parameter in step.run.model.parameters:
            parameter.grad = None

    def warn_of_suspect(self) -> None:
        """Reports the last bad loss as a warning, since no update has followed it."""
        if self._suspect and self._suspect.is_unreported_loss and not self._job.life.stopper.stop.is_certain:
            self._suspect.is_unreported_loss = False
            self._job.report([rules.passed_over(each) for each in self._suspect.findings], recurring=True)

    def _take_fault(self, step: StepState) -> Finding | None:
        """Returns the fault that the forward pass has been carried past. The losses of such a step mean nothing."""
        self._recoverer.propose_for_overflow(step)
        fault, step.fault, record = step.fault, None, step.run.history.current
        if fault:
            record.losses, record.gradient_norm = dict.fromkeys(record.losses, math.nan), None
        return step.locate([fault])[0] if fault else None

    def _lets_diverge(self, step: StepState) -> bool:
        """True in a range test, which the first call notes. It means to diverge, and restores the weights itself."""
        if not (step.run.in_range_test and _is_left_to_the_guard(step.run.settings) and _weights_have_grown(step)):
            return False
        if not self._has_noted_range_test:
            self._has_noted_range_test = True
            self._job.report([rules.diverged_in_range_test(*step.run.ramp.span)], on_every_rank=True)
        return True

    def _facts_of(self, step: StepState, errors: list[Finding], faults: list[Finding], *, passed_over: bool) -> Facts:
        """Collects what the table of verdicts asks. `faults` are the step's findings from its first error on."""
        if not errors:
            return Facts(fault=Fault.NONE)
        run = step.run
        diverges = Tag.NOT_FINITE in errors[0].tags and not step.raises_on_bad_loss and self._lets_diverge(step)
        if errors[0].rule != rules.LOSS_NOT_FINITE.id:
            return Facts(fault=Fault.OTHER, diverges_on_purpose=diverges)
        # The loop may also have left the bad terms out of its sum, and trained on the rest.
        has_bad_gradients = bool(step.gradients and step.gradients.not_finite)
        passed_over = passed_over or (not has_bad_gradients and _leaves_out_bad_terms(step))
        return Facts(
            fault=Fault.BAD_LOSS,
            diverges_on_purpose=diverges,
            user_stops=rules.LOSS_NOT_FINITE.id in run.settings.stop,
            user_skips=run.settings.may_skip,
            loop_passed_over=passed_over,
            loop_raises=step.raises_on_bad_loss,
            gradients_are_finite=not passed_over and _spoils_nothing(step, faults),
            sees_updates=run.setup.loop.is_inferred or bool(self._optimizers.of(run.model)),
        )

    def _suspect_the_loss(self, step: StepState, faults: list[Finding], *, is_passed_over: bool) -> None:
        """Keeps a bad loss until the update, and warns now if it is already clear that no update will apply it."""
        has_bad_gradients = bool(step.gradients and step.gradients.not_finite)
        # Before backward, a bad loss alone says nothing about the update.
        spoils_any_update = not has_bad_gradients and (step.gradients is not None or len(faults) > 1)
        self._suspect = _Suspect(faults, step, is_unreported_loss=True, spoils_any_update=spoils_any_update)
        if is_passed_over or (has_bad_gradients and step.run.setup.scaler is not None):
            self.warn_of_suspect()
        if is_passed_over:
            self._suspect = None

    def _judge_persistence(self, step: StepState, bad_loss: Finding) -> list[Finding]:
        """Returns an error if the weights are lost, although the loop seemed to deal with its bad losses."""
        model, in_a_row = step.run.model, self._bad_losses_in_a_row
        is_due = in_a_row > 0 and in_a_row % _MOST_BAD_LOSSES_IN_A_ROW == 0
        if (is_due or not self._optimizers.of(model)) and (
            names := with_nan_or_plus_inf(model.module.named_parameters())
        ):
            return [rules.with_spoilt_weights(bad_loss, names)]
        if in_a_row == _MOST_BAD_LOSSES_IN_A_ROW:
            self._job.report([rules.persisting(bad_loss, in_a_row)])
        return []

    def _try_or_rule(self, step: StepState, optimizer: Optimizer) -> None:
        """Rules on the suspect gradients: at once, or after the update if the optimizer may mend them."""
        updated = {id(each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None}
        named = step.run.model.module.named_parameters()
        names = not_finite((name, each.grad) for name, each in named if id(each) in updated)
        trial = None
        if _is_left_to_the_guard(step.run.settings) and not step.run.model.is_sharded and may_mend_gradients(optimizer):
            build = partial(UpdateTrial, optimizer)
            trial = self._runner.call(UpdateTrial, build, label="gradients that the optimizer's step() may repair")
        if trial is None:
            return self._rule_on_suspicion(step, names, has_gradients=bool(updated))

        @never_compiled
        @step.run.boundary.entry
        def after_update(*_: object) -> None:
            if self._trial is trial and self._any_suspect:
                self._rule_on_suspicion(step, names if trial.has_spoilt_anything() else [], has_gradients=bool(updated))
            self._trial = None

        self._trial = trial
        step.undo.enter_context(register_first_step_post_hook(optimizer, after_update))
        step.undo.callback(setattr, self, "_trial", None)

    def _rule_on_suspicion(self, step: StepState, names: list[str], *, has_gradients: bool) -> None:
        """Stops or skips if any rank's update is not finite. It is collective.

        `names` are the parameters whose gradients would put such values into this rank's weights.
        """
        suspect = self._suspect or _Suspect([_bad_gradients(step, Gradients(0.0, names, False))], step)
        # Of the ranks whose update is not finite, those report it that know which rank caused it.
        is_spoilt = bool(names or (has_gradients and suspect.spoils_any_update))
        knows_the_rank = suspect.findings[0].rank is not None
        priority = 0 if not is_spoilt else 2 if knows_the_rank else 1
        errors = []
        if is_spoilt and self._trial:
            self._trial.undo()
        if (best := self._vote(step, suspect, [], priority)) and priority == best:
            self._diagnoser.earlier_step = suspect.step
            errors = self._skip_or_keep(step, self._job.errors_among(suspect.findings[:1], recurring=True))
        if best:
            if self._vote(step, suspect, errors, self._wants_skip):
                if step.run.settings.recovers:
                    self._recoverer.settle(step)
                self._skip(step)
            self._any_suspect, self._suspect, self._diagnoser.earlier_step = False, None, None

    def _vote(self, step: StepState, suspect: _Suspect, errors: list[Finding], number: int) -> int:
        """Returns the maximum of `number` over the ranks. It stops if another rank has passed over this update."""
        is_after_the_loop = not self._job.progress.in_step and not step.run.settings.may_skip
        if step.run.comm is not self._job.comm or is_after_the_loop or step.is_local:
            return self._job.stop(errors) if errors else number
        with self._job.unless_overtaken(lambda _: self._job.report(suspect.findings[:1])):
            return self._job.vote(errors, [number])[0][0]

    def _skip_or_keep(self, step: StepState, errors: list[Finding]) -> list[Finding]:
        """Asks for a skip in place of `errors` where the settings and the budget allow it. Returns those that stay."""
        run = step.run
        if not errors or not run.settings.may_skip:
            return errors
        if run.settings.recovers:
            return self._recover_or_keep(step, errors)
        if not all(Tag.NOT_FINITE in each.tags and each.rule not in run.settings.stop for each in errors):
            return errors
        if step.skipping:
            return []
        budget = SkipBudget() if run.in_range_test else self._budget
        most_in_a_row = run.setup.skips_in_a_row() if run.setup.skips_in_a_row else None
        if (
            most_in_a_row
            and budget.skipped < FREE_STEPS
            and self._diagnoses_left
            and self._diagnoser.can_diagnose(errors)
        ):
            self._diagnoses_left -= 1
            errors = self._diagnoser.diagnose(errors)[0]
        judged = [
            budget.judge(each, run.rounds + (not step.voted), run.adapter.terms, most_in_a_row) for each in errors
        ]
        if errors_in(judged):
            return judged
        self._wants_skip = True
        self._runner.run("undo", step)  # under accumulation, the vote may come some steps later
        for finding in judged:
            self._job.reporter.report_recurring(finding, self._budget.key, on_every_rank=finding.rank is None)
        return []

    def _recover_or_keep(self, step: StepState, errors: list[Finding]) -> list[Finding]:
        """Proposes a remedy in place of `errors` if they have one. Returns those that stay."""
        if not all(self._recoverer.has_remedy_for(step, each) for each in errors):
            return errors
        if not step.skipping:
            self._wants_skip = True
            self._runner.run("undo", step)  # the diagnosis needs the buffers as they were
            self._recoverer.propose(self._diagnoser.earlier_step or step, errors)
        return []

    def _skip(self, step: StepState) -> None:
        if not step.skipping:
            step.skipping = step.run.history.current.skipped = True
            if not step.run.in_range_test:
                self._budget.spend(step.run.rounds)
            step.run.counts.skipped_steps += 1
            if not step.run.history.current.undone:
                self._runner.run("undo", step)  # at once, for an EMA or a checkpoint in the same step
        self._any_suspect, self._suspect, self._wants_skip = False, None, False


def _is_left_to_the_guard(settings: Settings) -> bool:
    """True if the user has not said what to do about values that are not finite."""
    return settings.on_bad_step != "skip" and rules.are_left_to_the_guard(settings)


def _weights_have_grown(step: StepState) -> bool:
    """Tells divergence from a bad batch in an exponential warm-up. Unlike the loss, it is the same on every rank."""
    first = step.run.history.first_weight_norm or 0.0
    return not norm_of(step.run.model.parameters) < _GROWTH_OF_DIVERGED_WEIGHTS * first


def _spoils_nothing(step: StepState, findings: Sequence[Finding]) -> bool:
    """True if a bad loss has finite gradients, as when all of a batch's labels are ignored in segmentation."""
    return len(findings) == 1 and bool(
        step.gradients and not step.gradients.not_finite and math.isfinite(step.gradients.norm)
    )


def _leaves_out_bad_terms(step: StepState) -> bool:
    bad = {name for name, value in step.run.history.current.losses.items() if not math.isfinite(value)}
    are_left_out = all(step.reached.get(name) is False for name in bad)
    return are_left_out and any(step.reached.values()) and not step.run.setup.loop.is_trainer


def _bad_gradients(step: StepState, gradients: Gradients) -> Finding:
    everything = [name for name, _ in step.run.model.module.named_parameters()]
    finding = rules.gradients_not_finite(gradients.not_finite, everything, step.run.history.current.losses)
    if gradients.are_own:
        return step.locate([finding])[0]
    told = "the guard saw them only after DDP had averaged them, so it cannot tell which rank they came from"
    return replace(finding, iteration=step.iteration, evidence=[*finding.evidence, told])
