"""The guard of one model. It knows no framework: a trainer's driver calls it, or a plain loop does."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Finding, GuardError, Settings, Tag, Vocabulary, not_checked, tags_of
from d2_ddp_guard.data.score_watch import ScoreWatch
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.forward_guard import guard_in_place
from d2_ddp_guard.ddp.wrapper import GuardedDDP
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.replicas import check_replicas
from d2_ddp_guard.distributed.rules.failures import is_device_fault, raised
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.engine.loop import SizedSteps, Steps
from d2_ddp_guard.engine.preflight import Preflight
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.saving import refuse_save
from d2_ddp_guard.engine.stats import RunStats
from d2_ddp_guard.engine.step import StepOrder
from d2_ddp_guard.pytorch.torch_private import bypasses_reducer, never_compiled
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.checks.pixels import PixelCheck
from d2_ddp_guard.step.checks.standard import standard_checks
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.model import GuardedModel, unwrap
from d2_ddp_guard.step.plain.adapter import Reader, UsersHints
from d2_ddp_guard.step.plain.matching import adapter_for
from d2_ddp_guard.step.state import RunState, Setup
from d2_ddp_guard.stored.runs import Counts

T = TypeVar("T")


class Guard:
    """Build one on every rank of the model, after the process group and before the loop::

        guard = Guard(model, output_dir="output")
        for images, targets in guard.steps(loader):
            losses = model(images, targets)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            guard.after_backward(losses)
            optimizer.step()

    Args:
        model: a `DistributedDataParallel` becomes a `GuardedDDP`, in place.
        output_dir: findings are appended to `guard/findings.rank<N>.jsonl` under it.
        num_classes: labels must be below it. It is read from a torchvision detector.
        ground_truth: takes the model's arguments and returns a `GroundTruth` for each image. Not needed for
            torchvision's targets or for `BoxList`.
        scaler: the `GradScaler`, if any. The guard then reports a scale that collapses.
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`. With `enabled=False` the guard
            does nothing.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        num_classes: int | None = None,
        ground_truth: Reader | None = None,
        scaler: Any = None,
        **settings: Any,
    ) -> None:
        self.settings, self._hints = Settings(enabled=True).updated(settings), UsersHints(num_classes, ground_truth)
        self._give_back = installation.take_charge(self)
        if not (dist.is_available() and dist.is_initialized()):  # else ranks could collect it at different times
            weakref.finalize(self, self._give_back)
        group = getattr(unwrap(model)[0], "process_group", None)
        self._connect = partial(Comm.of, group) if self.settings.enabled else Comm.alone
        self._open(output_dir, Setup(scaler=scaler))
        if not self.settings.enabled:
            self._job.life.close(wait=False)
        elif model is not None:
            self.attach(model)

    def _open(self, output_dir: Any, setup: Setup, earlier_findings: Sequence[Finding] = ()) -> None:
        self._job = job = Job(self.settings, self._connect(), output_dir)
        self._run = RunState(self.settings, job.comm, GuardedModel(None), setup=setup)
        self._earlier_findings = earlier_findings
        self._attached: tuple[torch.nn.Module, Adapter | None] | None = None
        self.history, self.counts = self._run.history, self._run.counts
        """This rank's recent steps, and what it has skipped, dropped and replaced."""
        self._runner, self._stats = Runner(job), RunStats(job, self._run)
        self._step = StepOrder(job, self._runner, self._run)
        self.preflight = Preflight(job, self._runner)
        self._scores = ScoreWatch(self.preflight.run, self.preflight.report)
        self._reducer: ReducerController | None = None
        self._has_seen_a_dataset = False
        self._use(Adapter())

    def steps(self, batches: Iterable[T], *, start: int | None = None) -> Iterator[T]:
        """Returns `batches` such that each is one guarded step. Like a loader, it can be used for every epoch.

        Iterations count on from the last pass, or from `start`. A pass that begins after a stop is a new training.
        """
        return (SizedSteps if isinstance(batches, Sized) else Steps)(self, batches, start)

    def after_backward(
        self, losses: Any = None, *, logged_as: Iterable[str] = (), total: Any = None, loop_raises: bool = False
    ) -> None:
        """Between backward and the update: the step's checks, and its vote if the ranks have reduced gradients.

        `losses` is a tensor or a dict of them; the default is what the model returned, or else `total`.
        `logged_as` gives the names to compare across ranks, if they are not those of `losses`. `loop_raises`
        says that the loop would next crash on a loss that is not finite. If a rank finds an error, every rank raises
        `GuardError` here or in `optimizer.step()`, and the weights are as they were before the step.
        """
        if not self.settings.enabled:
            return
        if not self._job.life.is_open:  # a stop that an `except RuntimeError` has swallowed
            self._job.life.obey()
        is_outside = not self._job.progress.in_step
        if is_outside:
            self._step.begin_late()
        step = self._step.state
        step.raises_on_bad_loss = loop_raises
        losses = total if losses is None and not step.losses else losses
        if losses is not None:
            step.losses = dict(losses) if isinstance(losses, (dict, Mapping)) else {"loss": losses}
            step.note_graph(step.losses)
        step.logged_losses = list(logged_as or (losses if isinstance(losses, Mapping) else ()))
        self._job.progress.in_model = False
        self._step.after_backward(is_asked=True)
        if is_outside:  # the update is still to come
            self._job.progress.enter(Phase.IDLE)

    def before_saving(self) -> None:
        """On the rank that saves: stops the run if the weights have overflowed, and keeps them under `guard/`."""
        if self._job.life.is_open and (findings := self._runner.collect("before_saving", self._step.state)):
            located = [replace(each, iteration=self._job.progress.iteration) for each in findings]
            if errors := self._job.errors_among(located):
                with self.paused():
                    refuse_save(self._job, self._run.model.module, errors)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around work that may take any time, such as evaluation or an upload: it is never taken for a stall."""
        self._job.progress.pauses += 1
        try:
            yield
        finally:
            self._job.progress.pauses -= 1

    def close(self, *, wait: bool = True) -> None:
        """On all ranks, when training is over. Optional: a guard also closes when it is dropped, and at exit."""
        self._give_back()
        self._step.leave_loop()
        self._step.drop(Phase.IDLE)
        self._step.optimizers.unhook()
        self._job.life.close(wait=wait)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close() if error is None else _Supervision(self).__exit__(kind, error, trace)

    @property
    def findings(self) -> list[Finding]:
        """All that this rank has reported."""
        return [*self._earlier_findings, *self._job.reporter.findings, *self._job.reporter.provisional]

    @property
    def skipping(self) -> bool:
        """Under `on_bad_step="skip"`: all ranks leave out this step's update. `optimizer.step()` then does nothing."""
        return self._step.state.skipping

    @property
    def images(self) -> list[dict[str, Any]]:
        """The `file_name` and `image_id` of this step's images, if you fill them in. Findings name them."""
        return self._step.state.images

    @images.setter
    def images(self, images: list[dict[str, Any]]) -> None:
        self._step.state.images = images

    @property
    def truths(self) -> list[GroundTruth]:
        """This step's ground truth as the model gets it, on the host: one for each image, in the batch's order."""
        return self._step.state.truths

    @property
    def pixels(self) -> int:
        return self._step.state.pixels

    @property
    def scaler(self) -> Any:
        return self._run.setup.scaler

    @scaler.setter
    def scaler(self, scaler: Any) -> None:
        self._run.setup = replace(self._run.setup, scaler=scaler)

    # For drivers.

    @classmethod
    def standing_in(cls, process_group: Any, output_dir: str, settings: Mapping[str, Any]) -> "Guard":
        """One that the script has not asked for, and that gives way to one that it has. With no `process_group` it
        involves no other rank."""
        guard = cls.__new__(cls)
        guard.settings = Settings(enabled=True).updated(settings)
        guard._hints, guard._give_back = UsersHints(), lambda: None
        guard._connect = partial(Comm.of, process_group) if process_group else Comm.alone
        guard._open(output_dir, Setup())
        return guard

    def start_afresh_if_stopped(self) -> bool:
        """Begins a new training of the same model if the script has caught a stop, as a sweep does between trials.

        Several ranks do so only after a value that is not finite, and only if they all raised that stop in one
        vote. Any other stop may have left them out of step, and is raised again. Returns whether a new training
        has begun.
        """
        job, attached, setup = self._job, self._attached, self._run.setup
        cause = job.life.stopper.stop.cause
        if not (self.is_stopped and cause and cause.findings):
            return False
        is_in_step = job.has_stopped_in_a_vote and not cause.absent
        if job.comm.size > 1 and not (is_in_step and Tag.NOT_FINITE in tags_of(cause.findings[0].rule)):
            return False
        self._step.state.undo.close()
        self._step.optimizers.unhook()
        self._run.model.module.zero_grad()  # the stop may have come before the loop's own call
        self._open(job.reporter.output_dir, setup, self.findings)
        self.start(setup)
        if attached:
            self.attach(*attached)
        return True

    def set_vocabulary(self, terms: Vocabulary) -> None:
        """In these terms, until a model is attached."""
        self._job.reporter.terms = terms

    def attach(self, model: torch.nn.Module, adapter: Adapter | None = None) -> None:
        """On all ranks: guard `model` from here on."""
        if not self.settings.enabled:
            return
        self._attached = model, adapter
        self._run.model = guarded = GuardedModel(model, is_called_by_driver=self._run.setup.is_inferred)
        self._reducer, adapter = None, adapter or adapter_for(guarded.module, self._hints, self.preflight.output_dir)
        self.set_vocabulary(adapter.terms)
        if (wrapper := guarded.wrapper) and bypasses_reducer(wrapper):
            why = "this DDP wrapper does not average all gradients through its reducer"
            self.preflight.report([not_checked("unused parameters and drift", why)])
        elif wrapper:
            parts, buffers = (wrapper.module, wrapper.device_ids, wrapper.process_group), wrapper.broadcast_buffers
            self._job.agree(check_replicas(*parts, is_wrapped=True, broadcasts_buffers=buffers))
            keeps_class = self._run.setup.is_inferred or installation.is_in_force
            self._reducer = guard_in_place(wrapper) if keeps_class else GuardedDDP.adopt(wrapper).controller
            self._reducer.serve(self._job)
        self._use(adapter)

    def start(self, setup: Setup) -> None:
        """On all ranks, before the first step."""
        self._run.setup, progress = setup, self._job.progress
        progress.under_trainer, progress.files_being_read = setup.is_trainer, setup.files_being_read
        progress.activity.slow_code, progress.may_idle = setup.slow_code, setup.is_inferred
        self._step.follow(self._reducer)

    def begin_step(self, iteration: int | None = None) -> None:
        """Before the batch is loaded."""
        is_inferred = iteration is None and self._run.setup.is_inferred
        if self.settings.enabled:
            self._step.begin(self._runner.ask("iteration") if is_inferred else iteration)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the wait for a batch, where no step is begun for it."""
        progress, before = self._job.progress, self._job.progress.phase
        progress.enter(Phase.DATA)
        try:
            yield
        except StopIteration:
            progress.ran_out = True
            raise
        except Exception as error:
            self._step.state.images = []  # they are those of the batch before
            self.note_exception(error)
            raise
        finally:
            progress.enter(before)

    def check_dataset(self, dataset: Any) -> None:
        """In the first step of a loop with no pre-flight. `dataset` may also be its loader."""
        was_first, self._has_seen_a_dataset = not self._has_seen_a_dataset, True
        if was_first and dataset is not None and self._job.comm.is_first:
            self._runner.ask("check_dataset", dataset, Preflight(self._job, self._runner, is_alone=True))

    def forward(self, function: Callable[..., Any], call: Call, *, screens: bool = True) -> Any:
        """For a driver that calls the model itself."""
        call = self._before_forward(call, screens)
        output = function(*call.arguments, **call.keywords)
        self._after_forward(output)
        return output

    @never_compiled
    def _before_forward(self, call: Call, screens: bool) -> Call:
        if screens:
            self.check_dataset(self._run.setup.dataset())
        return self._step.before_forward(*call, screens) or call

    @never_compiled
    def _after_forward(self, output: Any) -> None:
        self._step.after_forward(None, output)

    def after_loading(self) -> None:
        self._job.progress.enter(Phase.FORWARD)

    def screen(self, *arguments: Any, **keywords: Any) -> Call:
        """For an adapter that does not screen the forward's arguments."""
        self.after_loading()
        return self._step.screen(Call(arguments, keywords))

    def end_step(self) -> None:
        """After the update."""
        if self.settings.enabled:
            self._step.end()

    def save_if_finite(self, save: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Around a trainer's own method of saving."""
        self.before_saving()
        with self.paused():
            return save(*arguments, **keywords)

    def cancel_step(self) -> None:
        """There was no batch for it."""
        if self.settings.enabled:
            self._job.progress.cancel_step()
            self.history.steps.pop()
            self._step.drop(Phase.BETWEEN_STEPS)

    def leave_loop(self) -> None:
        """The script goes on with code of its own, which may take any time unless other ranks wait for it."""
        self._step.leave_loop()

    def supervise(
        self, explain: Callable[[Exception], list[Finding]] | None = None, *, iteration: int | None = None
    ) -> "_Supervision":
        """Around a trainer's work: an exception in it becomes the stop, with the cause that `explain` finds."""
        if iteration is not None:
            self._job.progress.iteration = iteration
        return _Supervision(self, explain)

    def fail(self, error: BaseException, *, explained_by: Sequence[Finding] = ()) -> BaseException:
        """`error` is ending training on this rank. Tells the other ranks, and returns what to raise."""
        self._give_back()
        self._step.state.undo.close()
        self._step.optimizers.unhook()
        return self._job.life.fail(error, explained_by)

    def note_exception(self, error: Exception) -> None:
        """Describes an exception that is leaving the step, for the summary in case the script catches it and ends."""
        progress = self._job.progress
        if not isinstance(error, GuardError):
            describe = partial(raised, error, self._job.comm.rank, progress.phase_name, progress.iteration, self.images)
            progress.exception = self._runner.call(raised, describe, label="exceptions that the script catches")

    @property
    def is_stopped(self) -> bool:
        """True once the job's stop has been raised on this rank, even if the script has caught it."""
        return not self._job.life.is_open and self._job.life.stopper.stop.is_certain

    def watches(self, optimizer: torch.optim.Optimizer) -> bool:
        """True if this guard is at work, and the optimizer either trains its model or runs inside its loop."""
        is_in_loop = self._job.progress.phase is not Phase.IDLE
        return self._job.life.is_open and (is_in_loop or self.is_updated_by(optimizer))

    @property
    def has_failed(self) -> bool:
        """As against having been left by an exception that the script may have meant."""
        return self._job.life.stopper.stop.is_certain or bool(self._job.reporter.provisional)

    @property
    def vote_is_due(self) -> bool:
        return self._step.vote_is_due

    @property
    def had_backward(self) -> bool:
        """Since the step was last judged."""
        return self._step.state.had_backward

    @property
    def has_losses(self) -> bool:
        """That have not been judged yet."""
        return bool(self._step.state.losses)

    @property
    def is_diagnosing(self) -> bool:
        return self._step.diagnoser.is_at_work

    def is_updated_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return self._run.model.is_updated_by(optimizer)

    @property
    def missing_losses(self) -> Sequence[str]:
        """After the vote: the names that other ranks log in this step, and this one lacks."""
        return self._step.state.missing_losses

    @property
    def totals(self) -> Counts:
        """`counts`, for all ranks."""
        return self._stats.totals

    def _use(self, adapter: Adapter) -> None:
        run, module = self._run, weakref.ref(self._run.model.module)
        run.adapter, self._stats.device = adapter, str(run.model.device)
        self._job.progress.activity.collectives.device = run.model.device
        self._job.progress.activity.is_evaluating = lambda: not getattr(module(), "training", True)
        self._runner.use(
            adapter,
            [*standard_checks(), PixelCheck(run.model.module), self._stats.balance, self._stats.coverage, self._stats],
        )
        self._step.route.hooks = ()
        self._step.follow(self._reducer)
        self._job.report(self._runner.start(run), on_every_rank=True)


class _Supervision:
    def __init__(self, guard: Guard, explain: Callable[[Exception], list[Finding]] | None = None) -> None:
        self._guard, self._explain, self._progress = guard, explain, guard._job.progress
        self._was_idle = False

    def __enter__(self) -> None:
        self._was_idle = self._progress.phase is Phase.IDLE
        if self._was_idle:
            self._progress.enter(Phase.BETWEEN_STEPS)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            if self._was_idle and not self._progress.in_step:
                self._progress.enter(Phase.IDLE)
            return
        is_unexplained = self._explain and isinstance(error, Exception) and not isinstance(error, GuardError)
        is_unexplained = is_unexplained and not is_device_fault(error)
        causes = self._guard.preflight.run("the cause of this error", self._explain, error) if is_unexplained else ()  # type: ignore[arg-type]
        if (stop := self._guard.fail(error, explained_by=causes or ())) is not error:
            raise stop from error
