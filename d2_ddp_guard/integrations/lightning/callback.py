"""Drives a `Session` from Lightning's loop. It imports neither package, so that it can serve both."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from d2_ddp_guard.core import Settings, not_checked
from d2_ddp_guard.engine.guard import Guard, session_of
from d2_ddp_guard.engine.inferred import InferredDriver
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.runtime.objects import replaced, wrap_method
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.plain.adapter import PlainAdapter, UsersHints
from d2_ddp_guard.step.state import Loop, Setup


class _Adapter(PlainAdapter):
    """Runs a failed step again through the module's `training_step`."""

    def run_model(self, model: Any, call: Call) -> Any:
        if not model.automatic_optimization:
            raise RuntimeError("under manual optimization, training_step would update the weights")
        with model.trainer.precision_plugin.train_step_context():  # the trainer's autocast
            return model.training_step(*call.arguments, **call.keywords)

    @contextmanager
    def forward_context(self, iteration: int) -> Iterator[None]:
        """Silences the module's logging, which is refused outside a hook and may be a collective."""
        with replaced(self._model, **dict.fromkeys(("log", "log_dict"), lambda *_, **__: None)):
            yield


class GuardedSteps:
    """Guards each `training_step` of `Trainer.fit`: `Trainer(callbacks=[GuardCallback()])`.

    Args:
        output_dir: where the findings log goes; the default is the trainer's `default_root_dir`.
        num_classes: labels must be below it. It is read from the detectors that the guard knows.
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`.
    """

    guard: Guard | None = None
    """The guard of the current or last training; its `findings` are all that this rank reported."""
    _running: tuple[InferredDriver, ExitStack, ExitStack] | None = None
    """Holds the driver, what undoes its wrappers, and the open wait for a batch, during a training."""

    @shared.entry
    def __init__(
        self, *, output_dir: str | os.PathLike[str] | None = None, num_classes: int | None = None, **settings: Any
    ) -> None:
        self._settings = Settings(enabled=True).updated(settings)  # a typo should fail before the data is loaded
        self._output_dir, self._hints = output_dir, UsersHints(num_classes)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the running guard. Spawning pickles the trainer, and so does saving a whole module."""
        return {**vars(self), "_running": None, "guard": None}

    @shared.entry
    def on_train_start(self, trainer: Any, module: Any) -> None:
        """Builds the guard. Lightning has set its own signal handlers by now, so the guard leaves those alone."""
        if not self._settings.enabled or next(e for e in trainer.callbacks if isinstance(e, GuardedSteps)) is not self:
            return
        self.guard = Guard(output_dir=self._output_dir or trainer.default_root_dir, **vars(self._settings))
        if session := session_of(self.guard):
            session.boundary.call(self._drive, trainer, module, session)

    def _drive(self, trainer: Any, module: Any, session: Session) -> None:
        model, is_manual = trainer.strategy.model, not module.automatic_optimization
        is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
        if is_unseen := trainer.world_size > 1 and (is_manual or not is_ddp):
            why = "Lightning runs the reducer itself under manual optimization" if is_ddp else "the strategy is not DDP"
            session.preflight.report([not_checked("unused parameters and drift", why)])
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        is_wrapped = is_ddp and not is_manual
        adapter = _Adapter(module, self._hints)
        loop = Loop.OPAQUE_TRAINER if is_unseen else Loop.INFERRED
        setup = Setup(loop=loop, scaler=scaler, dataset=lambda: trainer.train_dataloader)
        driver = InferredDriver(session, model if is_wrapped else module, adapter, setup)
        driver.iteration = lambda: int(trainer.fit_loop.epoch_loop.total_batch_idx)
        undo = ExitStack()
        self._running = driver, undo, ExitStack()
        wrap_method(trainer.strategy, "training_step", driver.forward, undo, session.boundary)
        wrap_method(trainer, "save_checkpoint", session.save_if_finite, undo, session.boundary)

    @shared.entry
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._running:
            self._running[2].close()

    @shared.entry
    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._loss = loss.detach() if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None

    @shared.entry
    def on_after_backward(self, *_: Any) -> None:
        if self._running:
            driver = self._running[0]
            driver.session.boundary.call(driver.after_backward, vars(self).pop("_loss", None))

    @shared.entry
    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._running:
            driver, _undo, loading = self._running
            driver.end_step()
            if not (trainer.is_last_batch or trainer.should_stop):
                loading.enter_context(driver.loading())

    on_validation_start = on_train_epoch_end = on_train_batch_start

    @shared.entry
    def on_train_end(self, *_: Any) -> None:
        if driver := self._stop_driving():
            driver.session.close()

    @shared.entry
    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        """Tells the other ranks before Lightning's teardown, which may wait for ranks that do not know yet."""
        if self._running:
            try:
                stop = self._running[0].session.fail(exception)
            finally:
                self._stop_driving()
            if stop is not exception:
                raise stop from None

    def _stop_driving(self) -> InferredDriver | None:
        running, self._running = self._running, None
        for undo in running[1:] if running else ():
            undo.close()
        return running[0] if running else None
