"""Defines `Guard`, which passes each of the user's calls on to a `Session`, inside the boundary."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import TracebackType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Finding, Settings, SettingsError
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.engine.loop import SizedSteps, Steps
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.runtime.boundary import Boundary, contained, shared, users_call
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.model import unwrap
from d2_ddp_guard.step.plain.adapter import Reader, UsersHints
from d2_ddp_guard.step.state import History
from d2_ddp_guard.stored.runs import Counts

T = TypeVar("T")


class Guard:
    """Guards a plain training loop. Build one on every rank, after the process group and before the loop::

        guard = Guard(model, output_dir="output")
        for images, targets in guard.steps(loader):
            losses = model(images, targets)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            guard.after_backward(losses)
            optimizer.step()

    Args:
        model: a `DistributedDataParallel` becomes a `GuardedDDP`, in place. Under `install()` it is guarded too,
            but keeps its class.
        output_dir: findings are appended to `guard/findings.rank<N>.jsonl` under it.
        num_classes: labels must be below it. It is read from a torchvision detector.
        ground_truth: takes the model's arguments and returns a `GroundTruth` for each image. Not needed for
            torchvision's targets or for `BoxList`.
        scaler: the `GradScaler`, if any. The guard then reports a scale that collapses.
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`. With `enabled=False` the guard
            does nothing, `checks=[...]` adds checks of your own, and `on_finding=function` is given each finding.
    """

    settings = Settings()
    """The settings in force."""
    _session: Session
    """Is missing if the guard is disabled, or has failed while it was built. Its boundary is off in both cases."""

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
        is_distributed = dist.is_available() and dist.is_initialized()
        self._boundary = Boundary(has_peers=is_distributed and dist.get_world_size() > 1)
        self._end_charge: Callable[[], object] = lambda: None
        """Lets `install()` infer guards again, which it does not while this one is in charge."""
        self._open(model, output_dir, (num_classes, ground_truth), scaler, settings)
        # Several ranks could collect a dropped guard at different times, and would then disagree on what to infer.
        if not is_distributed:
            weakref.finalize(getattr(self, "_session", self), self._end_charge)

    @contained
    def _open(self, model: Any, output_dir: Any, hints: tuple[Any, Any], scaler: Any, settings: dict[str, Any]) -> None:
        if not (model is None or isinstance(model, torch.nn.Module)):
            raise SettingsError(f"Guard takes a torch.nn.Module, and got a {type(model).__name__}")
        if not (output_dir is None or isinstance(output_dir, (str, os.PathLike))):
            raise SettingsError(f"output_dir is {output_dir!r}; it takes a path")
        self.settings = installation.with_users_code(Settings(enabled=True).updated(settings))
        users_hints = UsersHints(*hints)
        self._end_charge = installation.take_charge(is_trainer=False)
        if not self.settings.enabled:
            return self._boundary.turn_off()
        connect = partial(Comm.of, getattr(unwrap(model)[0], "process_group", None))
        self._session = Session(
            self._boundary,
            self.settings,
            connect,
            output_dir,
            hints=users_hints,
            on_end=self._end_charge,
            is_scripts_own=not installation.supplies_the_guard,
        )
        installation.scripts_own.add(self._session)
        self._session.use_scaler(scaler)
        if model is not None:
            self._session.attach(model)

    def steps(self, batches: Iterable[T], *, start: int | None = None) -> Iterator[T]:
        """Returns `batches` such that each is one guarded step. Like a loader, it can be used for every epoch.

        Iterations count on from the last pass, or from `start`. A pass that begins after a stop is a new training.
        """
        kind = SizedSteps if isinstance(batches, Sized) else Steps
        return kind(self._boundary, getattr(self, "_session", None), batches, start)

    @contained
    def after_backward(
        self, losses: Any = None, *, logged_as: Iterable[str] = (), total: Any = None, loop_raises: bool = False
    ) -> None:
        """Runs the step's checks between backward and the update, and its vote if the ranks have reduced gradients.

        `losses` is a tensor or a dict of them; the default is what the model returned, or else `total`.
        `logged_as` gives the names to compare across ranks, if they are not those of `losses`. `loop_raises`
        says that the loop would next crash on a loss that is not finite. If a rank finds an error, every rank raises
        `GuardError` here or in `optimizer.step()`, and the weights are as they were before the step.
        """
        names: list[str] = users_call(list, logged_as or ())
        self._session.after_backward(losses, logged_as=names, total=total, loop_raises=loop_raises)

    @contained
    def before_saving(self) -> None:
        """Stops the run if the weights have overflowed, and keeps them under `guard/`. Call it where you save."""
        self._session.before_saving()

    def paused(self) -> AbstractContextManager[None]:
        """Returns a context for work that may take any time, such as evaluation. It is never taken for a stall."""
        return nullcontext() if self._boundary.is_off else self._session.paused()

    # These two must also run once this guard's own boundary is off, so they use the shared one.
    @shared.entry
    def close(self, *, wait: bool = True) -> None:
        """Ends the training and undoes the guard's patches. Call it on all ranks, or on none.

        A guard also closes when it is dropped, and at exit, but its patches then stay until `uninstall()`. A
        closed guard that takes another step opens again.
        """
        self._end_charge()
        if hasattr(self, "_session"):
            self._session.close(wait=wait)

    def __enter__(self) -> "Guard":
        return self

    @shared.entry
    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None or self._boundary.is_off:
            self.close()
        elif (stop := self._session.fail(error)) is not error:
            raise stop from error

    @property
    def findings(self) -> list[Finding]:
        """All that this rank has reported."""
        reported = self._session.findings if hasattr(self, "_session") else []
        return reported + [each for each in self._boundary.findings if each not in reported]

    @property
    def skipping(self) -> bool:
        """True if `on_bad_step` has all ranks skip this update. `optimizer.step()` then does nothing."""
        return not self._boundary.is_off and self._session.step.skipping

    @property
    def images(self) -> list[dict[str, Any]]:
        """The `file_name` and `image_id` of this step's images, if you fill them in. Findings name them."""
        return [] if self._boundary.is_off else self._session.step.images

    @images.setter
    @contained
    def images(self, images: list[dict[str, Any]]) -> None:
        self._session.step.images = images

    @property
    def truths(self) -> list[GroundTruth]:
        """This step's ground truth as the model gets it, on the host: one for each image, in the batch's order."""
        return [] if self._boundary.is_off else self._session.step.truths

    @property
    def scaler(self) -> Any:
        """The `GradScaler`, if the guard knows of one that is enabled."""
        return None if self._boundary.is_off else self._session.run.setup.scaler

    @scaler.setter
    @contained
    def scaler(self, scaler: Any) -> None:
        self._session.use_scaler(scaler)

    @property
    def counts(self) -> Counts:
        """What this rank has skipped, dropped and replaced."""
        return self._session.run.counts if hasattr(self, "_session") else Counts()

    @property
    def history(self) -> History:
        """This rank's recent steps."""
        return self._session.run.history if hasattr(self, "_session") else History()


def session_of(guard: Guard | None) -> Session | None:
    """Returns the session behind a guard, for the driver of a trainer. None if the guard is off, or has failed."""
    return None if guard is None or guard._boundary.is_off else guard._session
