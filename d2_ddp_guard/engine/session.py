"""Holds the state of one guarded training, and is the one interface through which every driver moves it on.

A driver is the code that knows when a loop begins a step, runs backward and ends the step: `engine/loop.py` for a
plain loop, `engine/inferred.py` for a loop that says nothing, and one in each integration. A driver calls the session
from inside `session.boundary`. Only `supervise`, `fail` and `close` enter it by themselves, and `paused` needs none.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import torch

from d2_ddp_guard.core import Finding, GuardError, Settings, Tag, Vocabulary, not_checked, tags_of
from d2_ddp_guard.core.weak import weak
from d2_ddp_guard.crashes.workers import wrap_exception
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.forward_guard import guard_in_place
from d2_ddp_guard.ddp.wrapper import GuardedDDP
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.replicas import check_replicas
from d2_ddp_guard.distributed.stopping.progress import Phase, Progress
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.diagnoser import Diagnoser
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.engine.preflight import Preflight
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.saving import refuse_save
from d2_ddp_guard.engine.stats import RunStats
from d2_ddp_guard.engine.step import StepOrder
from d2_ddp_guard.engine.user_checks import build_checks
from d2_ddp_guard.pytorch.torch_private import bypasses_reducer, never_compiled
from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.boundary import Boundary, contained, shared
from d2_ddp_guard.runtime.registry import Holder
from d2_ddp_guard.runtime.symptoms import is_device_fault
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.checks.pixels import PixelCheck
from d2_ddp_guard.step.checks.standard import standard_checks
from d2_ddp_guard.step.model import GuardedModel
from d2_ddp_guard.step.plain.adapter import UsersHints
from d2_ddp_guard.step.plain.feed import expect_scored
from d2_ddp_guard.step.plain.matching import adapter_for
from d2_ddp_guard.step.score_watch import ScoreWatch
from d2_ddp_guard.step.state import RunState, Setup, StepState
from d2_ddp_guard.step.stored_labels import find_stored_records
from d2_ddp_guard.stored.runs import Counts

T = TypeVar("T")
Explain = Callable[[Exception], list[Finding]]
_after_forward = never_compiled(StepOrder.after_forward)


class Session:
    """The guard of one model, on one rank. It knows no framework.

    Building one is collective on the ranks that `connect` joins. It closes by itself when it is dropped.

    Args:
        boundary: contains the bugs of this session and of its driver.
        connect: returns the connection to the other ranks. It is called again for each new training.
        on_end: is called when the session is closed or fails.
        is_scripts_own: the script has built this guard, so the settings of `install()` do not reach it.
    """

    def __init__(
        self,
        boundary: Boundary,
        settings: Settings,
        connect: Callable[[], Comm],
        output_dir: Any = None,
        *,
        hints: UsersHints | None = None,
        on_end: Callable[[], object] = lambda: None,
        is_scripts_own: bool = False,
    ) -> None:
        self._way_in = None if is_scripts_own else installation.way_in
        self.boundary = boundary
        self.settings = settings
        self._connect = connect
        self._hints = hints or UsersHints()
        self._on_end = on_end
        self._patches = Holder(weak(self.is_open))
        self._open(output_dir, Setup())
        boundary.when_off(self._unhook)

    def _open(self, output_dir: Any, setup: Setup, earlier_findings: Sequence[Finding] = ()) -> None:
        """Builds all that belongs to one training."""
        self._users_checks = build_checks(self.settings)
        self._job = job = Job(self.settings, self._connect(), output_dir, self.boundary)
        self.progress = job.progress
        """Says whether, and where, this rank is in a step. Drivers read it, and only the session moves it on."""
        self._earlier_findings = earlier_findings
        self._attached: tuple[torch.nn.Module, Adapter | None] | None = None
        self._reducer: ReducerController | None = None
        self._has_seen_a_dataset = False
        self.run = RunState(self.settings, job.comm, GuardedModel(None), self.boundary, setup=setup)
        self._runner = Runner(job, self._users_checks)
        self._stats = RunStats(job, self.run)
        self._order = StepOrder(job, self._runner, self.run, self._patches)
        self.preflight = Preflight(job, self._runner, self.run.feed)
        self._scores = ScoreWatch(
            self.preflight.run, self.preflight.report, self.boundary, record=self._stats.recorder.note_scores
        )
        if patches.COCO_SCORES.is_needed(self.settings.ignore):
            # It has a holder of its own, since it also explains an evaluation that comes after `close`.
            self._scores.watch(Holder(weak(self.is_open)))
        if not installation.is_in_force:
            self._patches.wrap(patches.WORKER_ERRORS, shared.wrapper(wrap_exception))
        self.set_vocabulary(Adapter.terms)
        self._use(Adapter())

    # Before the first step.

    def set_vocabulary(self, terms: Vocabulary) -> None:
        """Sets the words in which findings name config keys, until `attach` takes those of the adapter."""
        self._job.reporter.terms = replace(terms, way_in=self._way_in) if self._way_in else terms

    def attach(self, model: torch.nn.Module, adapter: Adapter | None = None) -> None:
        """Guards `model` from here on. All ranks must call it."""
        is_inferred = self.run.setup.loop.is_inferred
        self._attached = model, adapter
        self._reducer = None
        self.run.model = guarded = GuardedModel(model, is_called_by_driver=is_inferred)
        adapter = adapter or adapter_for(guarded.module, self._hints, self.preflight.output_dir)
        self.set_vocabulary(adapter.terms)
        adapter.terms = self._job.reporter.terms
        if (wrapper := guarded.wrapper) and bypasses_reducer(wrapper):
            why = "this DDP wrapper does not average all gradients through its reducer"
            self.preflight.report([not_checked("unused parameters and drift", why)])
        elif wrapper:
            parts = wrapper.module, wrapper.device_ids, wrapper.process_group
            self._job.agree(check_replicas(*parts, is_wrapped=True, broadcasts_buffers=wrapper.broadcast_buffers))
            keeps_class = is_inferred or installation.is_in_force
            self._reducer = guard_in_place(wrapper) if keeps_class else GuardedDDP.adopt(wrapper).controller
            self._reducer.serve(self._job)
        self._use(adapter)

    def start(self, setup: Setup) -> None:
        """Takes what the driver knows of its loop. All ranks must call it, unless the loop is a plain one."""
        self.run.setup = setup
        self.progress.under_trainer = setup.loop.is_trainer
        self.progress.may_idle = setup.loop.is_inferred
        self.progress.files_being_read = setup.files_being_read
        self.progress.activity.slow_code = setup.slow_code
        self._order.use_reducer(self._reducer)

    def use_scaler(self, scaler: Any) -> None:
        self.run.setup = replace(self.run.setup, scaler=scaler)

    # A step, in its order.

    def begin_step(self, iteration: int | None = None) -> None:
        """Begins a step, before its batch is loaded. It raises the job's stop, if there is one."""
        if iteration is None and self.run.setup.loop.is_inferred and "iteration" in self._runner.adapters_methods:
            iteration = self._runner.ask("iteration")
        self._order.begin(iteration)

    def cancel_step(self) -> None:
        """Takes back the step that was just begun, since there was no batch for it."""
        self.progress.cancel_step()
        self.run.history.cancel()
        self._order.drop(Phase.BETWEEN_STEPS)

    def after_loading(self) -> None:
        self.progress.enter(Phase.FORWARD)

    def check_dataset(self, dataset: Any) -> None:
        """Checks a dataset, or that of a loader, in the first step of a loop that has no pre-flight."""
        is_first = not self._has_seen_a_dataset
        self._has_seen_a_dataset = True
        if is_first and dataset is not None:
            self._runner.ask("name_images_from", dataset)
            if self._job.comm.is_first:
                preflight = Preflight(self._job, self._runner, self.run.feed, is_alone=True)
                self._runner.ask("check_dataset", dataset, preflight)
                preflight.run("the test set", lambda: expect_scored(self.run.feed, self.run.setup.test_dataset()))
            self.watch_stored_records(dataset)

    def watch_stored_records(self, dataset: Any) -> None:
        """Has the first rank watch some labels that a dataset, or that of a loader, keeps in memory."""
        if self._job.comm.is_first:
            self.run.stored_records = self.preflight.run("the stored labels", find_stored_records, dataset) or ()

    def screen(self, *arguments: Any, **keywords: Any) -> Call:
        """Checks a batch's ground truth, for an adapter that cannot do so in the model's own call."""
        self.after_loading()
        return self._order.screen(Call(arguments, keywords))

    def forward(self, function: Callable[..., Any], call: Call, *, screens: bool = True) -> Any:
        """Runs the model as a part of the step, for a driver that makes the model's calls itself."""
        call = self._before_forward(call, screens)
        if self.run.recovers and not self.run.model.wrapper:
            function = partial(self._order.rescue.call, self.step, None, function)
        output = function(*call.arguments, **call.keywords)
        _after_forward(self._order, None, output)
        return output

    def after_backward(
        self, losses: Any = None, *, logged_as: Iterable[str] = (), total: Any = None, loop_raises: bool = False
    ) -> None:
        """Runs the step's checks, and its vote if the ranks have reduced gradients. `Guard` explains the arguments."""
        if not self._job.life.is_open:  # an `except RuntimeError` has swallowed a stop
            self._job.life.raise_if_stopping()
        began_no_step = not self.progress.in_step
        if began_no_step:
            self._order.begin_late()
        step = self._order.state
        step.raises_on_bad_loss = loop_raises
        losses = total if losses is None and not step.losses else losses
        if losses is not None:
            step.losses = dict(losses) if isinstance(losses, (dict, Mapping)) else {"loss": losses}
            if step.number == 1:
                step.note_graph(step.losses)
        step.logged_losses = list(logged_as or (losses if isinstance(losses, Mapping) else ()))
        self.progress.in_model = False
        self._order.after_backward(is_asked=True)
        if began_no_step:  # the step's state stays, since the update is still to come
            self.progress.enter(Phase.IDLE)

    def end_step(self) -> None:
        """Ends the step after its update, and runs any checks that are still due."""
        self._order.end()

    def leave_loop(self) -> None:
        """Notes that the script goes on with its own code, which may take any time unless other ranks wait for it."""
        self._order.leave_loop()

    # Between steps.

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Marks the wait for a batch in an inferred loop, where that wait begins no step."""
        was_loading = self.progress.is_loading
        self.progress.set_loading(True)
        try:
            yield
        except StopIteration:
            self.progress.ran_out = True
            raise
        except Exception as error:
            self.step.images = []  # they are those of the batch before
            self.note_exception(error)
            raise
        finally:
            self.progress.set_loading(was_loading)

    def rest(self) -> None:
        """Stops watching the updates of optimizers, until the next step begins."""
        self._order.optimizers.unhook()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Marks work that may take any time, such as evaluation or an upload, so that it is never taken for a stall."""
        progress = self.progress
        progress.pauses += 1
        try:
            yield
        finally:
            progress.pauses -= 1

    def before_saving(self) -> None:
        """Stops the run if the weights have overflowed, and keeps them under `guard/`. The rank that saves calls it."""
        if self._job.life.is_open and (findings := self._runner.run("before_saving", self.step, reports=False)):
            located = [replace(each, iteration=self.progress.iteration) for each in findings]
            if errors := self._job.errors_among(located):
                with self.paused():
                    refuse_save(self._job, self.run.model.module, errors)

    def save_if_finite(self, save: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Wraps a trainer's own method of saving in `before_saving` and `paused`."""
        self.before_saving()
        with self.paused():
            return save(*arguments, **keywords)

    # The end.

    def supervise(self, explain: Explain | None = None, *, iteration: int | None = None) -> "Supervision":
        """Returns a context for a trainer's work. An exception in it becomes the stop, with what `explain` finds.

        Every exception in the block counts as the script's, so the guard's own code there must be `contained`.
        """
        if iteration is not None:
            self.progress.iteration = iteration
        return Supervision(self, self.progress, explain)

    def fail(self, error: BaseException, *, explained_by: Sequence[Finding] = ()) -> BaseException:
        """Tells the other ranks that `error` is ending training on this one, and returns the exception to raise."""
        self._on_end()
        self.boundary.call(self._unhook)
        stop = self.boundary.call(self._job.life.fail, error, explained_by)
        return error if stop is None else stop

    def note_exception(self, error: Exception) -> None:
        """Describes an exception that is leaving the step, for the summary in case the script catches it and ends."""
        if not isinstance(error, GuardError):
            describe, label = self._order.diagnoser.describe, "exceptions that the script catches"
            self.progress.exception = self._runner.call(Diagnoser.describe, describe, error, label=label)

    def start_afresh_if_stopped(self) -> bool:
        """Begins a new training of the same model if the script has caught a stop, as a sweep does between trials.

        Several ranks do so only after a value that is not finite, and only if they all raised that stop in one
        vote. Any other stop may have left them out of step, and is raised again. Returns whether a new training
        has begun.
        """
        job, attached, setup = self._job, self._attached, self.run.setup
        cause = job.life.stopper.stop.cause
        if not (cause and cause.findings and self.is_stopped):
            return False
        is_in_step = job.has_stopped_in_a_vote and not cause.absent
        if job.comm.size > 1 and not (is_in_step and Tag.NOT_FINITE in tags_of(cause.findings[0].rule)):
            return False
        self._unhook()
        self.run.model.module.zero_grad()  # the stop may have come before the loop's own call
        self._open(job.reporter.output_dir, setup, self.findings)
        job.release_patches()
        self.start(setup)
        if attached:
            self.attach(*attached)
        return True

    def close(self, *, wait: bool = True) -> None:
        """Ends the training, and undoes the patches that no other guard needs. With `wait`, all ranks must call it."""
        self._on_end()
        self.boundary.call(self._close, wait)
        if self.boundary.is_off:
            with suppress(Exception):  # the failure has been reported, and this may be the very function that failed
                self._job.release_patches()
                self._patches.release()

    # What drivers may ask.

    @property
    def step(self) -> StepState:
        """The state of the current step. Between steps it is an empty one."""
        return self._order.state

    @property
    def vote_is_due(self) -> bool:
        """True if `after_backward` has yet to be called for this step, or for its latest backward pass."""
        return self._order.vote_is_due

    @property
    def is_stopped(self) -> bool:
        """True once the job's stop has been raised on this rank, even if the script has caught it."""
        return self._job.life.stopper.stop.is_certain and not self._job.life.is_open

    @property
    def has_failed(self) -> bool:
        """True if the guard has recorded an error. False for an exception that the script may still catch."""
        return self._job.life.stopper.stop.is_certain or bool(self._job.reporter.provisional)

    @property
    def findings(self) -> list[Finding]:
        """All that this rank has reported."""
        return [*self._earlier_findings, *self._job.reporter.findings, *self._job.reporter.provisional]

    @property
    def totals(self) -> Counts:
        """What all ranks together have skipped, dropped and replaced."""
        return self._stats.totals

    @property
    def warning_count(self) -> int:
        """The number of rules that any rank has warned of."""
        return len(self._stats.warned_of())

    def is_open(self) -> bool:
        """True until the session has been closed or turned off, or its stop raised."""
        return not self.boundary.is_off and self._job.is_open()

    def watches(self, optimizer: torch.optim.Optimizer) -> bool:
        """True if this session is at work, and the optimizer either trains its model or runs inside its loop."""
        is_in_the_loop = self.progress.step_phase is not Phase.IDLE
        return self._job.life.is_open and (is_in_the_loop or self.run.model.is_updated_by(optimizer))

    @never_compiled
    def _before_forward(self, call: Call, screens: bool) -> Call:
        if screens and not self._has_seen_a_dataset:
            self.check_dataset(self.run.setup.dataset())
        return self._order.before_forward(*call, screens) or call

    def _use(self, adapter: Adapter) -> None:
        """Builds the checks for the attached model, and runs those that come before the first step."""
        run, stats, activity = self.run, self._stats, self.progress.activity
        module = weakref.ref(run.model.module)
        run.adapter = adapter
        stats.device = str(run.model.device)
        activity.is_evaluating = lambda: not getattr(module(), "training", True)
        own = [*standard_checks(), PixelCheck(run.model.module), self._order.watch, stats.balance]
        own = [each for each in own if self._job.comm.size > 1 or not each.compares_ranks]
        self._runner.use(adapter, [*own, *stats.coverage.checks(), stats, stats.waiting, stats.recorder])
        self._order.forget_the_model()
        self._order.use_reducer(self._reducer)
        self._job.report(self._runner.start(run), on_every_rank=True)

    def _unhook(self) -> None:
        """Takes the current step's hooks off the model, and stops watching optimizers."""
        try:
            self._order.state.undo.close()
        finally:
            self._order.optimizers.unhook()

    def _close(self, wait: bool) -> None:
        self._order.leave_loop()
        self._order.drop(Phase.IDLE)
        self._unhook()
        self._job.close(wait=wait)
        self._patches.release()


class Supervision:
    """The context that `Session.supervise` returns."""

    def __init__(self, session: Session, progress: Progress, explain: Explain | None) -> None:
        self._boundary = session.boundary
        self._session = session
        self._progress = progress
        self._explain = explain
        self._was_idle = False

    @contained
    def __enter__(self) -> None:
        self._was_idle = self._progress.step_phase is Phase.IDLE
        if self._was_idle:
            self._progress.enter(Phase.BETWEEN_STEPS)

    @contained
    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            if self._was_idle and not self._progress.in_step:
                self._progress.enter(Phase.IDLE)
        elif (stop := self._session.fail(error, explained_by=self._causes_of(error))) is not error:
            raise stop from error

    def _causes_of(self, error: BaseException) -> list[Finding]:
        if not self._explain or not isinstance(error, Exception) or isinstance(error, GuardError):
            return []
        if is_device_fault(error):
            return []
        return self._session.preflight.run("the cause of this error", self._explain, error) or []
