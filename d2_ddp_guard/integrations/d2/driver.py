"""Drives a `Guard` from a detectron2 trainer, from `before_train` to the end of `after_train`."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.engine.hooks import EvalHook
from msgspec.structs import asdict, replace

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import terms_of, value_at
from d2_ddp_guard.integrations.d2.preflight import agreement
from d2_ddp_guard.integrations.d2.preflight.stages import DataStages, check_before_training
from d2_ddp_guard.integrations.d2.step.adapter import Detectron2Adapter
from d2_ddp_guard.runtime.patching import wrap_method
from d2_ddp_guard.step.state import Setup
from d2_ddp_guard.stored.runs import Counts

_LOOP_LOGGER = logging.getLogger("detectron2.engine.train_loop")


class Detectron2Driver:
    """Hooks cannot see an exception or get between backward and the update, so this wraps a few of the
    trainer's methods, on the instance, and puts them back when training ends."""

    def __init__(self, trainer: Any, guard: Guard, stages: DataStages) -> None:
        """Before any hook's `before_train`, so that a failure there stops every rank too."""
        self._trainer, self.guard, self._stages = trainer, guard, stages
        self._cfg = getattr(trainer, "cfg", None)
        clipping = value_at(self._cfg, "SOLVER.CLIP_GRADIENTS", {})
        self._clips_by_value = clipping.get("ENABLED") and clipping.get("CLIP_TYPE") == "value"
        self._undo = ExitStack()
        self._handled_outside = sys.exc_info()[1]
        self._undo.callback(self._leave_step)
        self._in_step, self._undo_in_step = False, ExitStack()
        self._model: Any = None
        self._counts: Counts | None = None
        self._takes_stock_steps = private.takes_stock_steps(trainer)
        guard.set_vocabulary(terms_of(self._cfg))
        _LOOP_LOGGER.addFilter(self._is_news)
        self._undo.callback(_LOOP_LOGGER.removeFilter, self._is_news)
        wrap_method(trainer, "after_train", self._after_train, self._undo)
        wrap_method(trainer, "before_step", self._before_step, self._undo)
        wrap_method(trainer, "run_step", self._run_step, self._undo)
        wrap_method(trainer, "after_step", self._after_step, self._undo)
        for owner, name in private.methods_after_backward(trainer):
            wrap_method(owner, name, self._after_backward, self._undo)

    def start(self) -> None:
        trainer, guard = self._trainer, self.guard
        with guard.supervise():
            agreement.agree_on_config(guard, self._cfg)
            files_being_read = check_before_training(
                trainer, guard, self._stages, self._follow_model(), takes_stock_steps=self._takes_stock_steps
            )
            setup = Setup(
                scaler=getattr(private.loop_of(trainer), "grad_scaler", None),
                is_trainer=True,
                names_its_losses=self._takes_stock_steps,
                last_iteration=trainer.max_iter - 1,
                shuffle=guard.preflight.run("the sampler", private.shuffle_of, getattr(trainer, "data_loader", None)),
                files_being_read=files_being_read,
                slow_code=private.slow_code,
            )
            guard.start(setup)
            for checkpointer in private.checkpointers_of(trainer):
                wrap_method(checkpointer, "save", guard.save_if_finite, self._undo)

    def _follow_model(self) -> torch.nn.Module:
        self._model = self._trainer.model
        adapter = Detectron2Adapter(self._model, self._cfg, self.guard.preflight.output_dir)
        self.guard.attach(self._model, adapter)
        return adapter.module

    def _before_step(self, run_hooks: Callable[[], None]) -> None:
        """A step lies between the hooks, since a trainer may take it by a method of its own."""
        with self.guard.supervise(iteration=self._trainer.iter):
            run_hooks()
            self._begin_step()

    def _run_step(self, run_step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self.guard.supervise():
            if not self._in_step:
                self._begin_step()
            result = run_step(*arguments, **keywords)
            self._end_step()
        return result

    def _after_step(self, run_hooks: Callable[[], None]) -> None:
        with self.guard.supervise(iteration=self._trainer.iter):
            if self._in_step:
                self._end_step()
            run_hooks()

    def _begin_step(self) -> None:
        if self._trainer.model is not self._model:  # a later hook has wrapped or replaced it
            self._follow_model()
        self.guard.begin_step(self._trainer.iter)
        self._in_step = True
        if self._clips_by_value and isinstance(self._trainer.optimizer, torch.optim.Optimizer):
            wrap_method(self._trainer.optimizer, "step", self._update_used_only, self._undo_in_step)

    def _end_step(self) -> None:
        self._leave_step()
        self.guard.end_step()
        self._put_counts()

    def _leave_step(self) -> None:
        self._in_step = False
        if self._clips_by_value:
            self._undo_in_step.close()

    def _put_counts(self) -> None:
        """Not in every step, since the storage keeps all that it is given."""
        counts, storage = self.guard.totals, getattr(self._trainer, "storage", None)
        if storage and (counts != self._counts or private.writer_is_due(self._trainer)):
            self._counts = replace(counts)
            for name, count in asdict(counts).items():
                storage.put_scalar(f"guard/{name}", count, smoothing_hint=False)

    def _update_used_only(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """detectron2's clipping by value crashes on a parameter with no gradient, which an optimizer skips anyway."""
        if self.guard.vote_is_due:
            self.guard.after_backward()
        with ExitStack() as undo:
            for group in self._trainer.optimizer.param_groups:
                undo.callback(group.update, params=group["params"])
                group["params"] = [parameter for parameter in group["params"] if parameter.grad is not None]
            return step(*arguments, **keywords)

    def _after_backward(self, write_metrics: Any, *arguments: Any, **keywords: Any) -> Any:
        metrics = arguments[0] if arguments and isinstance(arguments[0], (dict, Mapping)) else None
        if self.guard.vote_is_due:
            # Another writer may be given metrics that are no losses, and that may well be NaN.
            is_stock = getattr(write_metrics, "__qualname__", "").startswith(SimpleTrainer.__name__ + ".")
            raises = private.may_raise_on_bad_loss(write_metrics)
            self.guard.after_backward(metrics if is_stock else None, logged_as=metrics or (), loop_raises=raises)
            if metrics is not None and (missing := self.guard.missing_losses):
                arguments = ({**metrics, **dict.fromkeys(missing, torch.zeros(()))}, *arguments[1:])
        # It would raise on this step's losses. All ranks leave out its gather together.
        return None if self.guard.skipping and metrics is not None else write_metrics(*arguments, **keywords)

    def _after_train(self, after_train: Callable[[], None]) -> None:
        error = sys.exc_info()[1]
        with self._undo:
            if error is None or error is self._handled_outside:
                with self.guard.supervise():
                    after_train()
                    self.guard.close()
                return
            stop = self.guard.fail(error)
            if not self.guard.has_failed:
                return after_train()
            # After a failure, an evaluation would wait for ranks that are gone, and no hook may hide the cause.
            with private.hooks_without(self._trainer, EvalHook), suppress(Exception):
                after_train()
            if stop is not error:
                raise stop from None

    def _is_news(self, record: logging.LogRecord) -> bool:
        """The loop logs a traceback for every exception; the guard has a better account of a failure."""
        return not (record.exc_info and (self.guard.has_failed or isinstance(record.exc_info[1], GuardError)))
