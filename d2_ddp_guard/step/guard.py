"""The per-step guard. It knows no framework: a hook drives it, or a plain loop does."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.ddp.job import Job
from d2_ddp_guard.ddp.keeper import Keeper
from d2_ddp_guard.ddp.progress import Phase
from d2_ddp_guard.ddp.start_checks import check_replicas
from d2_ddp_guard.ddp.wrapper import GuardedDDP
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.peers import Peers
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.targets import Reader, TargetScreen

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
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        num_classes: int | None = None,
        ground_truth: Reader | None = None,
        **settings: Any,
    ) -> None:
        self.settings = Settings().updated(settings)
        self._targets = TargetScreen(self, num_classes, ground_truth)
        self.job = Job(self.settings, output_dir)
        self.check = self.job.check
        self.probes = Probes()
        self.peers = Peers(self.job)
        self.pixels = 0
        self.images: list[dict[str, Any]] = []
        """The `file_name` and `image_id` of this step's images, if you fill them in. Findings name them."""
        self.truths: list[GroundTruth] = []
        """This step's ground truth as the model gets it, on the host: one for each image, in the batch's order."""
        self.screens: dict[str, Screen] = {"ground truth": self._targets}
        """For adapters: checks of each forward's arguments, by what they check. One may return new arguments."""
        self._model: torch.nn.Module | None = None
        self._keeper: Keeper | None = None
        self._hooks: list[Any] = []
        self._model_losses: dict[str, torch.Tensor] = {}
        self._voted = self._in_forward = False
        self.job.progress.enter(Phase.IDLE)
        if model is not None:
            self.attach(model)

    @property
    def findings(self) -> list[Finding]:
        """All that this rank has reported."""
        return list(self.job.reporter.findings)

    def attach(self, model: torch.nn.Module) -> None:
        """On all ranks: guard `model`, for a guard that was built without one."""
        self._model, self._keeper = model, None
        self._targets.follow(model)
        wrapper = getattr(model, "_orig_mod", model)  # under torch.compile
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            self.job.agree(check_replicas(wrapper.module, wrapper.device_ids, wrapper.process_group))
            self._keeper = GuardedDDP.adopt(wrapper).keeper
            self._keeper.serve(self.job)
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
                    return
                self.job.progress.enter(Phase.FORWARD)
                yield batch
                self.end_step()
        finally:
            self._unhook()
            self.job.progress.enter(Phase.IDLE)

    def begin_step(self, iteration: int | None = None) -> None:
        """Before the batch is loaded."""
        self.job.obey()
        self._unhook()
        self.job.progress.begin_step(iteration)
        self.peers.begin_step()
        self.images, self.pixels, self._model_losses, self._voted = [], 0, {}, False
        self.truths = []
        # Hooks live for one step, so a model that is copied or pickled between steps carries none.
        self.hook_this_step(register_optimizer_step_pre_hook(self._before_update))
        if self._model is not None:
            before = only_for(self._model, self._before_forward)
            self.hook_this_step(self._model.register_forward_pre_hook(before, with_kwargs=True))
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
            self.end_step()
            self.job.progress.enter(Phase.IDLE)
            return
        self._voted = True
        self.job.progress.enter(Phase.VOTE)
        named = self._model_losses if losses is None else losses if isinstance(losses, Mapping) else {"loss": losses}
        self._model_losses = {}
        self.check("losses", self.probes.add_losses, named)
        errors = self._report_all_but_errors(self._read_probes())
        self.peers.loss_names.declare(logged_as or (losses if isinstance(losses, Mapping) else ()))
        self.peers.vote(errors, self.pixels)
        self.job.progress.enter(Phase.UPDATE)

    def end_step(self) -> None:
        """After the update."""
        self._in_forward = False
        if self.vote_is_due:
            self.after_backward()
        self._unhook()
        self.images, self.truths = [], []
        self.job.progress.enter(Phase.BETWEEN_STEPS)

    def close(self) -> None:
        """On all ranks, when training is over. Optional: the guard also closes when the process exits."""
        self._unhook()
        self.job.close()

    def fail(self, error: BaseException, *, explained_by: Sequence[Finding] = ()) -> BaseException:
        """`error` is ending training on this rank. Stops the other ranks, and returns what to raise."""
        self._unhook()
        if isinstance(error, Exception) and not isinstance(error, GuardError) and not self.job.closed:
            # Bad anchors or a bad loss are the cause of what they made crash.
            suspects = [*self._read_probes_after_failure(), *self.locate(explained_by)]
            causes = errors_in(self.settings.apply_policy(suspects))[:1]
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
        unsettled = self._keeper is not None and self._keeper.usage.open
        return self.job.progress.in_step and not self._in_forward and (unsettled or not self._voted)

    def hook_this_step(self, handle: Any) -> None:
        self._hooks.append(handle)

    def report(self, findings: Sequence[Finding]) -> None:
        """Report what this rank found in this step. An error stops the job from here."""
        if errors := self._report_all_but_errors(self.locate(findings)):
            self.job.stop(errors)

    def locate(self, findings: Sequence[Finding]) -> list[Finding]:
        """`findings` with this rank, this iteration and, if they have no examples, this step's images."""
        rank, iteration = self.job.ranks.rank, self.job.progress.iteration
        return [
            replace(each, rank=rank, iteration=iteration, examples=each.examples or self.images) for each in findings
        ]

    def _report_all_but_errors(self, findings: Sequence[Finding]) -> list[Finding]:
        judged = self.settings.apply_policy(findings)
        for finding in judged:
            if finding.severity != "error":
                self.job.reporter.report_recurring(finding)
        return errors_in(judged)

    def _read_probes(self) -> list[Finding]:
        """Up to the first error: what comes after it in the step is its symptom."""
        findings = self.probes.read()
        first = next(
            (index for index, each in enumerate(findings) if errors_in(self.settings.apply_policy([each]))), None
        )
        return self.locate(findings if first is None else findings[: first + 1])

    def _read_probes_after_failure(self) -> list[Finding]:
        try:
            self.probes.add_losses(self._model_losses)
            return self._read_probes()
        except RuntimeError:  # a device assert has destroyed the context
            return []

    def _before_forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        self._in_forward = True
        self.job.progress.enter(Phase.FORWARD)
        for what, screen in self.screens.items():
            changed: Call | None = self.check(what, screen, arguments, keywords)
            arguments, keywords = changed or (arguments, keywords)
        return arguments, keywords

    def _after_forward(self, _inputs: Any, output: Any) -> None:
        self._in_forward = False
        self.job.progress.enter(Phase.BACKWARD)
        for name, value in (output if isinstance(output, Mapping) else {"loss": output}).items():
            if isinstance(value, torch.Tensor) and value.requires_grad and value.numel() == 1:
                self._model_losses[name] = value.detach()

    def _before_update(self, *_: Any) -> None:
        """The last chance to vote, for a loop that did not call `after_backward` after its backward."""
        if self.vote_is_due:
            self.after_backward()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def only_for(module: torch.nn.Module, hook: Callable[..., T]) -> Callable[..., T | None]:
    """A module hook that `deepcopy` shares in place of copying, and that ignores the copies."""
    return lambda caller, *arguments: hook(*arguments) if caller is module else None
