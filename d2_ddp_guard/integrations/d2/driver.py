"""Drives a `Guard` from a detectron2 trainer, from `before_train` to the end of `after_train`."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.engine.hooks import EvalHook
from msgspec.structs import asdict

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.patching import wrap_method
from d2_ddp_guard.dist.progress import Phase
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.loading import crashes
from d2_ddp_guard.integrations.d2.preflight import agreement, start_up
from d2_ddp_guard.integrations.d2.preflight.stages import Preflight
from d2_ddp_guard.integrations.d2.step import clipping
from d2_ddp_guard.integrations.d2.step.adapter import StepChecks

_LOOP_LOGGER = logging.getLogger("detectron2.engine.train_loop")


class Driver:
    """Hooks cannot see an exception or get between backward and the update, so this one wraps a few of the
    trainer's methods, on the instance, and puts them back when training ends."""

    def __init__(self, trainer: Any, guard: Guard, preflight: Preflight) -> None:
        self._trainer, self._guard, self._preflight = trainer, guard, preflight
        self._cfg = getattr(trainer, "cfg", None)
        self._undo = ExitStack()
        self._handled_outside = sys.exc_info()[1]
        self._stop: BaseException | None = None
        self._model: Any = None
        self._counts: dict[str, int] = {}
        self._checks: StepChecks | None = None

    def open(self) -> None:
        """Before any hook's `before_train`, so that a failure there stops every rank too."""
        self._guard.job.progress.enter(Phase.BETWEEN_STEPS)
        self._guard.job.progress.steps_are_only_training = True
        _LOOP_LOGGER.addFilter(self._is_news)
        self._undo.callback(_LOOP_LOGGER.removeFilter, self._is_news)
        wrappers = [(self._trainer, "after_train", self._after_train), (self._trainer, "run_step", self._run_step)]
        wrappers += [(self._trainer, name, self._run_hooks) for name in ("before_step", "after_step")]
        for owner, name, wrapper in wrappers:
            wrap_method(owner, name, wrapper, self._undo)
        for owner, name in private.methods_after_backward(self._trainer):
            wrap_method(owner, name, self._after_backward, self._undo)

    def run_guarded(self, function: Callable[[], None]) -> None:
        with self._one_stop():
            function()

    def start(self) -> None:
        with self._one_stop():
            agreement.agree_on_config(self._guard, self._cfg)
            checks = self._follow_model()
            start_up.check_before_training(self._trainer, self._guard, self._preflight, checks.inner, checks.regions)
            self._guard.scaler = getattr(private.loop_of(self._trainer), "grad_scaler", None)
            for checkpointer in private.checkpointers_of(self._trainer):
                wrap_method(checkpointer, "save", self._save_if_finite, self._undo)

    def _follow_model(self) -> StepChecks:
        self._model, self._checks = self._trainer.model, StepChecks(self._guard, self._trainer.model, self._cfg)
        return self._checks

    def _run_step(self, run_step: Callable[[], Any]) -> Any:
        guard = self._guard
        with self._one_stop():
            # A later hook may have wrapped or replaced it.
            checks = self._checks if self._checks and self._trainer.model is self._model else self._follow_model()
            guard.peers.last_iteration = self._trainer.max_iter - 1
            guard.begin_step(self._trainer.iter)
            checks.hook_this_step()
            with ExitStack() as undo:
                if clipping.clips_by_value(self._cfg) and isinstance(self._trainer.optimizer, torch.optim.Optimizer):
                    wrap_method(self._trainer.optimizer, "step", self._update_used_only, undo)
                result = run_step()
            guard.end_step()
            self._put_counts()
        return result

    def _put_counts(self) -> None:
        """Not in every step, since the storage keeps all that it is given."""
        counts, storage = asdict(self._guard.account.totals), getattr(self._trainer, "storage", None)
        if storage and (counts != self._counts or private.writer_is_due(self._trainer)):
            self._counts = counts
            for name, count in counts.items():
                storage.put_scalar(f"guard/{name}", count, smoothing_hint=False)

    def _save_if_finite(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._guard.before_saving()
        return save(*arguments, **keywords)

    def _update_used_only(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._guard.vote_is_due:
            self._guard.after_backward()
        with clipping.unused_hidden(self._trainer.optimizer):
            return step(*arguments, **keywords)

    def _after_backward(self, write_metrics: Any, *arguments: Any, **keywords: Any) -> Any:
        metrics = arguments[0] if arguments and isinstance(arguments[0], Mapping) else None
        if self._guard.vote_is_due:
            # Another writer may be given metrics that are no losses, and that may well be NaN.
            is_stock = getattr(write_metrics, "__qualname__", "").startswith(SimpleTrainer.__name__ + ".")
            self._guard.after_backward(metrics if is_stock else None, logged_as=metrics or ())
            if metrics is not None and (missing := self._guard.peers.loss_names.missing):
                arguments = ({**metrics, **dict.fromkeys(missing, torch.zeros(()))}, *arguments[1:])
        # It would raise on this step's losses. All ranks leave out its gather together.
        return None if self._guard.skipping and metrics is not None else write_metrics(*arguments, **keywords)

    def _run_hooks(self, run_hooks: Callable[[], None]) -> None:
        self._guard.job.progress.iteration = self._trainer.iter
        self.run_guarded(run_hooks)

    def _after_train(self, after_train: Callable[[], None]) -> None:
        error = sys.exc_info()[1]
        with self._undo:
            if error is None or error is self._handled_outside:
                with self._one_stop():
                    after_train()
                    self._guard.close()
                return
            stop = self._stop or self._fail(error)
            # After a failure, an evaluation would wait for ranks that are gone, and no hook may hide the cause.
            with private.hooks_without(self._trainer, EvalHook), self._guard.job.brief_farewell(), suppress(Exception):
                after_train()
            if stop is not error:
                raise stop from None

    @contextmanager
    def _one_stop(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stop = self._fail(error)
            if stop is error:
                raise
            raise stop from error

    def _fail(self, error: BaseException) -> BaseException:
        guard, progress = self._guard, self._guard.job.progress
        causes = crashes.explain_step(error)
        if progress.phase is Phase.DATA:
            files = progress.files_being_read()
            guard.images = [{"file_name": name} for name in files]
            causes += crashes.explain_loading(error, files[0]) if len(files) == 1 else []
        self._stop = guard.fail(error, explained_by=causes)
        return self._stop

    def _is_news(self, record: logging.LogRecord) -> bool:
        """The loop logs a traceback for every exception; the guard has a better account of its own stops."""
        return not (
            record.exc_info and (record.exc_info[1] is self._stop or isinstance(record.exc_info[1], GuardError))
        )
