"""Puts the parts of a step in order: the screen, the checks, the read-back, the vote and the update gate."""

import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.core.weak import WeakRoster
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.diagnoser import Diagnoser
from d2_ddp_guard.engine.optimizers import Optimizers, gradients_of
from d2_ddp_guard.engine.recovery.forward import ForwardRescue
from d2_ddp_guard.engine.recovery.remedies import Recoverer
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.screen import BatchScreen
from d2_ddp_guard.engine.snapshots.watch import DivergenceWatch
from d2_ddp_guard.engine.targets import STEPS_OF_SEARCH, TargetRoute
from d2_ddp_guard.engine.unreduced import UnreducedUpdates
from d2_ddp_guard.engine.updates import UpdateGate
from d2_ddp_guard.pytorch.torch_private import current_backward
from d2_ddp_guard.pytorch.walk import tensors_in
from d2_ddp_guard.runtime.registry import Holder
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.model import is_time_to_refresh
from d2_ddp_guard.step.state import Loop, RunState, StepState


class StepOrder:
    """Runs the steps of one `Session`.

    The methods from `begin` to `end` stand in the order in which a step calls them. In a plain loop, `end` runs when
    the loop asks for its next batch.
    """

    def __init__(self, job: Job, runner: Runner, run: RunState, holder: Holder) -> None:
        self._job = job
        self._progress = job.progress
        self._runner = runner
        self._run = run
        self.state = StepState(run)
        self.optimizers = Optimizers(self.before_update, run.boundary, holder)
        self.watch = DivergenceWatch(self.optimizers)
        self.diagnoser = Diagnoser(job, runner, self.state, self.watch)
        self._recoverer = Recoverer(job, self.diagnoser, self.watch)
        self.rescue = ForwardRescue(job.progress, runner, self.diagnoser, self._recoverer)
        self._gate = UpdateGate(job, runner, self.diagnoser, self.optimizers, self._recoverer)
        self._screen = BatchScreen(job, runner, run.lost_files)
        self.route = TargetRoute(runner, self.screen, self._keep_losses_in)
        self._reducer: ReducerController | None = None
        self._unreduced = UnreducedUpdates(job)
        self._optimizers_met: dict[bool, WeakRoster[torch.optim.Optimizer]] = defaultdict(WeakRoster)
        """The optimizers that have made an update, by whether they held parameters of the model then."""
        self._voted_since_update = self._follows_a_refresh = False
        self._thread = threading.get_ident()
        job.diagnose_with(self.diagnoser)

    def begin(self, iteration: int | None) -> None:
        """Makes a new `StepState`, and hooks the model and the optimizers for this step."""
        self.state.undo.close()
        iteration = self._job.begin_step(iteration)
        self._thread = threading.get_ident()
        number = self._progress.steps
        self.state = step = self.diagnoser.step = StepState(self._run, number, iteration, is_time_to_refresh(number))
        self._run.history.begin(iteration)
        self._hook(step)
        self._runner.run("begin_step", step)

    def before_forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any], screens: bool = True) -> Call | None:
        """Records and screens the model's arguments. Returns new ones if objects were dropped from them."""
        step, call, recorded = self.state, Call(arguments, keywords), len(self.state.forwards)
        self._progress.in_model = step.saw_forward = True
        self._progress.enter(Phase.FORWARD)
        if torch.is_grad_enabled():
            self._runner.run("before_forward", step, call)
        screened = self.screen(call) if screens and self.route.leaves_it_to_the_model(step, call) else call
        if screened is not call and len(step.forwards) > recorded:
            step.forwards[-1].take(screened)
        return None if screened is call else screened

    def after_forward(self, _inputs: Any, output: Any) -> None:
        """Keeps the losses in the model's output, or else looks for the criterion that will make them."""
        self._progress.in_model = False
        self._progress.enter(Phase.BACKWARD)
        if not self.state.updated:  # under Lightning's manual optimization, the update is part of the forward pass
            self._progress.awaits_backward |= self._run.model.module.training and torch.is_grad_enabled()
        self._runner.run("after_forward", self.state, output)
        self._keep_losses_in(output)
        if not self.state.losses and self.state.number <= STEPS_OF_SEARCH:  # a criterion will make them
            self.route.search(self.state)

    def after_backward(self, *, is_asked: bool, may_vote: bool = True) -> None:
        """Runs every check's probe, reads their numbers back in one transfer, and votes on the result.

        `is_asked` is false if the loop did not call for it, and it runs late: before the update or as the step ends.
        """
        step = self.state
        had_backward = is_asked or step.had_backward or step.run.setup.loop is Loop.STOCK_TRAINER
        passed_over = bool(step.losses) and not had_backward
        self._progress.enter(Phase.VOTE)
        self._progress.awaits_backward = False
        if step.had_backward and step.forwards:  # the script has trained on, perhaps with no torch optimizer
            self._progress.exception = None
        if self._reducer and self._reducer.is_joining:
            self.use_reducer(self._reducer)
        findings = self._runner.run("probe", step, reports=False)
        findings = (findings and step.locate(findings)) + self._runner.read_probes(step)
        errors = self._gate.judge(step, findings, passed_over=passed_over)
        step.losses = {}
        step.had_backward = False
        step.is_judged = True
        if may_vote and self._ranks_meet(is_asked):
            self.vote(step, errors)
        elif errors:
            self._job.stop(errors)
        self._progress.enter(Phase.UPDATE)

    def vote(self, step: StepState, errors: list[Finding]) -> None:
        """Makes the vote of a step, which is collective. It stops every rank if any has `errors`.

        Otherwise the gate, the reducer's controller and the checks each get their part of the tally. A healthy step
        has no other vote; for a suspect, the gate makes two more before the update.
        """
        ballot = [*self._gate.ballot(step), *self._runner.ballot(step)]
        tally, usage = self._tally(errors, ballot, self._reducer.usage.ballot() if self._reducer else None)
        step.run.rounds += not step.voted
        step.seconds = self._progress.seconds_until(self._end_of_own_work())
        self._gate.settle(step, tally[: UpdateGate.BALLOT_WIDTH])
        if self._reducer:
            self._reducer.settle(usage)
        self._runner.settle(step, tally[UpdateGate.BALLOT_WIDTH :])
        if self._run.recovers:
            self._gate.judge_rise(step)
        step.voted = self._voted_since_update = True
        step.was_reduced = False

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Runs before the update of any optimizer in the process, and lets the gate pass, skip or stop it."""
        is_the_models = self._run.model.is_updated_by(optimizer)
        # In backward, this thread's work goes on in one of autograd's.
        is_elsewhere = threading.get_ident() != self._thread and current_backward() < 0
        if is_elsewhere and (self._run.setup.loop.is_inferred or not is_the_models):
            return
        if not self._job.life.is_open:  # the script has caught a stop, which concerns this model alone
            return self._job.life.raise_if_stopping() if is_the_models else None
        step = self.state
        if self._progress.in_step and not self._progress.in_model:
            self._catch_up(step, optimizer, is_the_models)
        if step.number and self._optimizers_met[is_the_models].add(optimizer):
            self._runner.run("on_new_optimizer", step)
        if is_the_models and step.number:
            if self._run.recovers:
                self._recoverer.before_update(step, optimizer)
            self._runner.run("before_update", step, optimizer)
            step.updated, self._voted_since_update = True, False
            self._progress.exception = None  # the script has trained on after it
        elif step.number:
            self._runner.run("before_other_update", step, optimizer)
        self._gate.before_update(step, optimizer, is_the_models=is_the_models)

    def end(self) -> None:
        """Judges what the loop has left unjudged, and drops the step's state."""
        self._progress.in_model = False
        if self.vote_is_due:
            self.after_backward(is_asked=False, may_vote=not self._vote_can_wait())
        if self.state.skipping:
            self._gate.discard(self.state)
        self.drop(Phase.BETWEEN_STEPS)

    def use_reducer(self, reducer: ReducerController | None) -> None:
        """Decides which ranks vote in a step, and whether the wrapper's ballot joins that vote.

        A wrapper on another group of ranks, or under `join()`, votes by itself.
        """
        job, run = self._job, self._run
        is_joining = bool(reducer and reducer.is_joining)
        self._reducer = reducer if reducer and reducer.comm is job.comm and not is_joining else None
        meets = self._reducer or (self._meets_every_step and not is_joining)
        run.comm = job.comm if meets else Comm(rank=job.comm.rank)

    def forget_the_model(self) -> None:
        """Forgets which module took the targets and which optimizers were met, when another model is attached."""
        self.route.hooks = ()
        self._optimizers_met.clear()

    def screen(self, call: Call) -> Call:
        """Checks the ground truth in `call`, and returns the call to make."""
        return self._runner.call(self._screen, self._screen, self.state, call, default=call)

    @property
    def vote_is_due(self) -> bool:
        """True until the step has been judged, and again after any later backward pass."""
        is_open = self._progress.in_step and not self._progress.in_model
        return is_open and (self.state.had_backward or self.state.was_reduced or not self.state.is_judged)

    def drop(self, phase: Phase) -> None:
        """Removes the step's hooks, frees its batch, and moves on to `phase`."""
        self.state.undo.close()
        self.state = self.diagnoser.step = StepState(self._run, iteration=self._progress.iteration)
        self._progress.enter(phase)

    def begin_late(self) -> None:
        """Begins a step after its backward pass, for a loop that calls nothing but `after_backward`."""
        self.begin(None)
        self.state.undo.close()
        self.state.saw_forward, self.state.was_reduced = True, bool(self._reducer and self._reducer.usage.open)

    def leave_loop(self) -> None:
        """Removes the step's hooks and keeps its state: an exception may have ended the loop, and reach us yet."""
        self.state.undo.close()
        self._progress.enter(Phase.IDLE)
        if self.state.skipping:
            self._gate.discard(self.state)
            self.state.skipping = False
        self._gate.warn_of_suspect()

    @property
    def _meets_every_step(self) -> bool:
        """True if the ranks must synchronise in every step: under a trainer, or to skip together without DDP."""
        return self._run.setup.loop.is_trainer or (self._run.settings.may_skip and self._reducer is None)

    def _ranks_meet(self, is_asked: bool) -> bool:
        """True if all ranks are sure to reach this point, so that they can vote here.

        In a plain loop a rank may pass over a batch, or accumulate more than another.
        """
        if self._run.comm.size == 1 or self.state.was_reduced:
            return True
        return self._meets_every_step and (is_asked or not self.state.voted)

    def _vote_can_wait(self) -> bool:
        """True if the vote is left to the next update, which all ranks reach. After `break`, no step is ended."""
        run = self._run
        is_plain = run.comm.size > 1 and not run.setup.loop.is_trainer and run.settings.on_bad_step != "skip"
        return is_plain and self.state.was_reduced and bool(self.optimizers.of(run.model))

    def _end_of_own_work(self) -> float:
        """Returns when this rank had its gradients, or 0 if that cannot be told from its wait for other ranks."""
        if self._job.comm.size == 1:  # the read-back has waited for the device too
            return time.perf_counter()
        return self._reducer.watch.own_gradients_at if self._reducer else 0.0

    def _tally(self, errors: list[Finding], ballot: list[int], usage: Any) -> tuple[list[int], Any]:
        if self._run.comm is self._job.comm:
            return self._job.vote(errors, ballot, usage)
        if errors:
            self._job.stop(errors)
        return ballot, usage

    def _catch_up(self, step: StepState, optimizer: torch.optim.Optimizer, is_the_models: bool) -> None:
        """Judges the step before an update, if the loop has not called `after_backward`.

        There is no vote before another model's update, since its optimizer may be on one rank alone.
        """
        if self.vote_is_due and (is_the_models or step.had_backward):
            self.after_backward(is_asked=False, may_vote=is_the_models or self._run.comm.size == 1)
        is_unreduced = is_the_models and self._reducer and not (step.voted or self._voted_since_update)
        if is_unreduced and gradients_of(optimizer):
            if self._run.settings.on_bad_step == "skip":  # the ranks need a vote to skip together
                self.vote(step, [])
            else:
                self._settle_alone(step, optimizer)

    def _settle_alone(self, step: StepState, optimizer: torch.optim.Optimizer) -> None:
        """Decides on an update that follows no all-reduce. There is no vote, since other ranks may never come."""
        step.is_local = True
        deferred, self._run.deferred_findings = self._run.deferred_findings, []
        self._gate.settle(step, self._gate.ballot(step))
        self._job.report(deferred, on_every_rank=True)
        self._runner.call(self._unreduced, self._unreduced.before_update, step, optimizer)

    def _hook(self, step: StepState) -> None:
        model = self._run.model
        if step.refreshes:
            model.refresh()
        if step.refreshes or self._follows_a_refresh:  # most checks that retire do so in a step that refreshes
            self._runner.forget_retired_checks()
        self._follows_a_refresh = step.refreshes
        if not self.optimizers.is_hooked:
            self.optimizers.hook()
        methods: tuple[Any, Any] = self.before_forward, self.after_forward
        for hook, method in zip(model.hooks, methods, strict=False):
            hook.install(method, step.undo, self._run.boundary)
        self._runner.hook_modules(step)
        if self.route.hooks:
            self.route.hook(step)
        if self._run.recovers:
            self.rescue.hook(step, self.route.consumer, self.after_forward)
        if self._reducer:
            self._reducer.on_reduction = partial(self._run.boundary.call, self._on_reduction, step)
            step.undo.callback(setattr, self._reducer, "on_reduction", None)

    def _on_reduction(self, step: StepState, *, is_done: bool) -> None:
        step.had_backward = step.was_reduced = True
        self._runner.run("after_reduction" if is_done else "before_reduction", step)

    def _keep_losses_in(self, output: Any) -> None:
        if self._run.setup.loop is Loop.STOCK_TRAINER and type(output) is dict and self.state.number > STEPS_OF_SEARCH:
            self.state.losses = dict(output)  # should backward crash
            return
        losses = self._runner.ask("losses", output)
        # Backward will show the loss of an inferred loop, so a number that is not called one is not taken.
        if self._run.setup.loop.is_inferred:
            losses = {name: each for name, each in losses.items() if isinstance(output, Mapping) and "loss" in name}
        if losses:
            self._runner.call(self, self._keep_losses, self.state, losses, label="losses")

    @staticmethod
    def _keep_losses(step: StepState, losses: Mapping[str, Any]) -> None:
        """Keeps the losses without their graph, and hooks each to learn whether backward comes through it."""
        step_ref = weakref.ref(step)  # a graph that the script keeps must not keep the batch

        def note_backward(name: str, _: Any) -> None:
            if current := step_ref():
                current.had_backward = current.reached[name] = True

        if step.number == 1:
            step.note_graph(losses)
        for name, value in losses.items():
            terms = tensors_in(value)
            step.losses[name], step.reached[name] = [term.detach() for term in terms], False
            for term in terms:
                if term.grad_fn:
                    term.grad_fn.register_prehook(partial(step.run.boundary.call, note_backward, name))
