"""The per-step guard. It knows no framework: a hook drives it, or a plain loop does."""

import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.wrapper import GuardedDDP
from d2_ddp_guard.diagnosis.diagnoser import Diagnoser
from d2_ddp_guard.dist.job import Job
from d2_ddp_guard.dist.progress import Phase
from d2_ddp_guard.dist.replicas import check_replicas
from d2_ddp_guard.engine.model_watch import ModelWatch, only_for
from d2_ddp_guard.engine.peers import Peers
from d2_ddp_guard.engine.stats import Account
from d2_ddp_guard.engine.updates import Updates
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.history import History
from d2_ddp_guard.step.plain.adapter import Reader, TargetScreen
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.rules.losses import is_about_non_finite_values, weights_not_finite
from d2_ddp_guard.step.rules.wording import IN_KEYWORDS
from d2_ddp_guard.step.state import Adapter, Scene

__all__ = ["Call", "Guard", "Screen", "only_for"]

T = TypeVar("T")
Call = tuple[tuple[Any, ...], dict[str, Any]]
Screen = Callable[[tuple[Any, ...], dict[str, Any]], Call | None]


class Guard:
    """Build one on every rank, after the process group and before the loop::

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
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`.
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
        self.settings = Settings().updated(settings)
        self._targets = TargetScreen(self, num_classes, ground_truth)
        self.job = Job(self.settings, output_dir)
        self.check = self.job.check
        self.probes = Probes()
        self.peers = Peers(self.job)
        self.scaler, self.adapter = scaler, Adapter()
        self.history = History()
        self.watch = ModelWatch(torch.nn.Module(), may_skip=False)
        self.updates = Updates(self)
        self.account = Account(self.job, self.history, self.peers.balance)
        self.counts = self.account.counts
        """What this rank has skipped, dropped and replaced. `account.totals` has the same for all ranks."""
        self.investigator = Diagnoser(self)
        self.peers.riders += [self.updates, self.account]
        self.job.examiner, self.job.on_end = self.investigator, self.account.close
        self.pixels = 0
        self.images: list[dict[str, Any]] = []
        """The `file_name` and `image_id` of this step's images, if you fill them in. Findings name them."""
        self.truths: list[GroundTruth] = []
        """This step's ground truth as the model gets it, on the host: one for each image, in the batch's order."""
        self.screens: dict[str, Screen] = {"ground truth": self._targets}
        """For adapters: checks of each forward's arguments, by what they check. One may return new arguments."""
        self._model: torch.nn.Module | None = None
        self._keeper: ReducerController | None = None
        self._hooks: list[Any] = []
        self._voted = self._in_forward = False
        self.job.progress.enter(Phase.IDLE)
        if model is not None:  # a plain loop: adapters attach theirs later, and have words of their own
            self.job.reporter.reword = IN_KEYWORDS
            self.attach(model)

    @property
    def findings(self) -> list[Finding]:
        """All that this rank has reported."""
        return list(self.job.reporter.findings)

    @property
    def skipping(self) -> bool:
        """Under `on_bad_step="skip"`: all ranks leave out this step's update. `optimizer.step()` then does nothing."""
        return self.updates.skipping

    def attach(self, model: torch.nn.Module) -> None:
        """On all ranks: guard `model`, for a guard that was built without one."""
        self._model, self._keeper = model, None
        self.watch = watch = ModelWatch(model, may_skip=self.settings.on_bad_step == "skip")
        self._targets.follow(watch.module)
        self.account.device = str(watch.device)
        if not watch.takes_hooks:
            what, why = "ground truth, statistics and the cause of a bad step", "a model like this one takes no hooks"
            fix = "use model = torch.compile(model) in place of TorchScript or model.compile()"
            self.job.report([not_checked(what, why, fix)], on_every_rank=True)
        if wrapper := watch.wrapper:
            self.job.agree(check_replicas(wrapper.module, wrapper.device_ids, wrapper.process_group))
            self._keeper = GuardedDDP.adopt(wrapper).keeper
            self._keeper.serve(self.job)
            self._keeper.on_own_gradients = partial(self.check, "gradients", watch.gradients.measure_own)
            self._keeper.on_reduced = partial(self.check, "gradients", watch.gradients.note_reduced)
        self.peers.follow(self._keeper)

    def steps(self, batches: Iterable[T], *, start: int | None = None) -> Iterator[T]:
        """Yields `batches`, one guarded step each. Iterations count on from the last call, or from `start`."""
        iterator = iter(batches)
        try:
            while True:
                self.begin_step(start)
                start = None
                try:
                    batch = next(iterator)
                except StopIteration:
                    self.job.progress.cancel_step()
                    self.history.steps.pop()
                    return
                self.job.progress.enter(Phase.FORWARD)
                yield batch
                self.end_step()
        finally:
            self.unhook()
            self.job.progress.left_in_forward = self._in_forward
            self.job.progress.enter(Phase.IDLE)

    def begin_step(self, iteration: int | None = None) -> None:
        """Before the batch is loaded."""
        self.job.obey()
        self.unhook()
        self.job.progress.begin_step(iteration)
        self.peers.begin_step()
        self.history.begin(self.job.progress.iteration or 0)
        self.watch.begin_step(self.job.progress.steps)
        if self.job.progress.steps == 1:
            self.check("the weights", self.watch.gradients.probe_weights, self.probes, self.history.add_first_weights)
        self.updates.begin_step()
        self.images, self.truths, self.pixels = [], [], 0
        self._voted = self._in_forward = False
        # Hooks live for one step, so a model that is copied or pickled between steps carries none.
        self.hook_this_step(register_optimizer_step_pre_hook(self._before_update))
        if self._model is not None and self.watch.takes_hooks:
            before = only_for(self._model, self._before_forward)
            self.hook_this_step(self._model.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            self.hook_this_step(self._model.register_forward_hook(only_for(self._model, self._after_forward)))

    def after_backward(self, losses: Any = None, *, logged_as: Iterable[str] = ()) -> None:
        """On all ranks, between backward and the update: the step's checks, and its one vote.

        `losses` is a tensor or a dict of them; the default is what the model returned. `logged_as` gives
        the names to compare across ranks, if they are not those of `losses`. If any rank has found an error,
        every rank raises `GuardError` here.
        """
        if self.job.closed:  # a stop that an `except RuntimeError` has swallowed
            self.job.obey()
        if not self.job.progress.in_step:
            self.begin_step()
            self.after_backward(losses, logged_as=logged_as)
            self._leave_step(Phase.IDLE)
            self.hook_this_step(register_optimizer_step_pre_hook(self._before_update))  # the update is still to come
            return
        self._voted = True
        self.job.progress.enter(Phase.VOTE)
        watch = self.watch
        named = watch.losses if losses is None else losses if isinstance(losses, Mapping) else {"loss": losses}
        watch.losses, watch.had_backward = {}, False
        self.check("losses", self.probes.add_losses, named, self.history.add_losses)
        self.check("buffers", watch.buffers.probe, self.probes)
        self.check("gradients", watch.gradients.probe, self.probes, self.scaler, self.updates.receive)
        self.peers.probe(self.probes)
        errors = self.updates.before_vote(self.report_all_but_errors(self._read_probes()))
        self.peers.loss_names.declare(logged_as or (losses if isinstance(losses, Mapping) else ()))
        self.peers.vote(errors, self.pixels)
        self.job.progress.enter(Phase.UPDATE)

    def end_step(self) -> None:
        """After the update."""
        self._in_forward = False
        if self.vote_is_due:
            if self._is_alone and self.watch.losses and not self.watch.had_backward:
                self._warn_of_unused_losses()
            self.after_backward()
        if self.skipping:
            self.watch.buffers.restore()
            self.watch.gradients.discard()  # no later step may add to them
        self._leave_step(Phase.BETWEEN_STEPS)

    def before_saving(self) -> None:
        """On the rank that saves: stops the run if a checkpoint would hold a NaN or an infinity."""
        spoilt, everything = self.check("the weights", self.watch.spoilt_tensors) or ([], [])
        if spoilt and not self.job.closed:
            self.job.report([replace(weights_not_finite(spoilt, everything), iteration=self.job.progress.iteration)])

    def close(self) -> None:
        """On all ranks, when training is over. Optional: the guard also closes when the process exits."""
        self.unhook()
        self.job.close()

    def fail(self, error: BaseException, *, explained_by: Sequence[Finding] = ()) -> BaseException:
        """`error` is ending training on this rank. Stops the other ranks, and returns what to raise."""
        self.unhook()
        if isinstance(error, Exception) and not isinstance(error, GuardError) and not self.job.closed:
            # Bad anchors or a bad loss are the cause of what they made crash.
            suspects = [*self._read_probes_after_failure(), *self.locate(explained_by)]
            causes = errors_in(self.settings.apply_policy(suspects))[:1]
            if causes and is_about_non_finite_values(causes[0]):
                traceback.clear_frames(error.__traceback__)  # the diagnosis needs the memory of the failed pass
            error = GuardError(causes) if causes else error
        return self.job.fail(error, self.images)

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.close()
        elif (cause := self.fail(error)) is not error:
            raise cause from None

    # For adapters.

    @property
    def vote_is_due(self) -> bool:
        """Once a step, and again after any later backward. The same on every rank."""
        unsettled = self._keeper.usage.open if self._keeper else self.watch.had_backward
        return self.job.progress.in_step and not self._in_forward and (unsettled or not self._voted)

    def hook_this_step(self, handle: Any) -> None:
        self._hooks.append(handle)

    def unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def scene(self) -> Scene:
        return Scene(self.job.progress.iteration, self.watch.forwards, self.images, self.truths)

    def report(self, findings: Sequence[Finding]) -> None:
        """Report what this rank found in this step. An error stops the job from here."""
        if errors := self.report_all_but_errors(self.locate(findings)):
            self.job.stop(errors)

    def locate(self, findings: Sequence[Finding]) -> list[Finding]:
        """`findings` with this rank, this iteration and, if they have no examples, this step's images."""
        rank, iteration = self.job.ranks.rank, self.job.progress.iteration
        return [
            replace(each, rank=rank, iteration=iteration, examples=each.examples or self.images) for each in findings
        ]

    def report_all_but_errors(self, findings: Sequence[Finding]) -> list[Finding]:
        judged = self.settings.apply_policy(findings)
        for finding in judged:
            if finding.severity != "error":
                self.job.reporter.report_recurring(finding)
        return errors_in(judged)

    @property
    def _is_alone(self) -> bool:
        return self._keeper is None and self.job.ranks.size == 1

    def _warn_of_unused_losses(self) -> None:
        """The loop has passed over this batch by itself, so its loss has harmed nothing."""
        probes, losses, self.watch.losses = Probes(), self.watch.losses, {}
        probes.add_losses(losses, self.history.add_losses)
        self.report([replace(each, severity="warning") for each in probes.read()])

    def _leave_step(self, phase: Phase) -> None:
        self.unhook()
        self.watch.end_step()
        self.images, self.truths = [], []
        self.job.progress.enter(phase)

    def _read_probes(self) -> list[Finding]:
        """Up to the first error: what comes after it in the step is its symptom."""
        findings = self.probes.read()
        first = next(
            (index for index, each in enumerate(findings) if errors_in(self.settings.apply_policy([each]))), None
        )
        return self.locate(findings if first is None else findings[: first + 1])

    def _read_probes_after_failure(self) -> list[Finding]:
        try:
            self.probes.add_losses(self.watch.losses, self.history.add_losses)
            return self._read_probes()
        except RuntimeError:  # a device assert has destroyed the context
            return []

    def _before_forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        self._in_forward = True
        self.job.progress.enter(Phase.FORWARD)
        forward = self.check("the batch for a replay", self.watch.record, arguments, keywords, len(self.truths))
        for what, screen in self.screens.items():
            if changed := self.check(what, screen, arguments, keywords):
                arguments, keywords = changed
                if forward:
                    forward.take(arguments, keywords)
        return arguments, keywords

    def _after_forward(self, _inputs: Any, output: Any) -> None:
        self._in_forward = False
        self.job.progress.enter(Phase.BACKWARD)
        # With a wrapper, the reducer tells of a backward pass. Without one, a second vote is safe only when alone.
        self.watch.after_forward(output, tell_of_backward=self._is_alone)

    def _before_update(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call | None:
        self._judge_update(optimizer)
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return None

        def judged_closure(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._judge_update(optimizer)
            return loss

        if "closure" in keywords:
            return arguments, {**keywords, "closure": judged_closure}
        return (arguments[0], judged_closure, *arguments[2:]), keywords

    def _judge_update(self, optimizer: torch.optim.Optimizer) -> None:
        """The last chance to vote, for a loop that did not call `after_backward` after its backward."""
        if self._in_forward:
            return
        if self.vote_is_due:
            self.after_backward()
        self.history.add_rate(optimizer)
        self.updates.before_update(optimizer)
