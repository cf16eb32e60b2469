"""Drives a `Session` from a detectron2 trainer, from `before_train` to the end of `after_train`."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from detectron2.engine import SimpleTrainer
from detectron2.engine.hooks import EvalHook
from msgspec.structs import asdict, replace

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.integrations.d2 import private, resuming
from d2_ddp_guard.integrations.d2.checkpoints import save_last_good, saved_before
from d2_ddp_guard.integrations.d2.config import output_dir_in, terms_of, value_at
from d2_ddp_guard.integrations.d2.loading.mapper import times_of
from d2_ddp_guard.integrations.d2.preflight import agreement
from d2_ddp_guard.integrations.d2.preflight.stages import DataStages, check_before_training
from d2_ddp_guard.integrations.d2.step.adapter import Detectron2Adapter
from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.boundary import contained
from d2_ddp_guard.runtime.objects import wrap_method
from d2_ddp_guard.runtime.registry import Holder, Undo
from d2_ddp_guard.step.state import Loop, Setup
from d2_ddp_guard.stored.runs import Counts

_LOOP_LOGGER = logging.getLogger("detectron2.engine.train_loop")
_NORM = "guard/gradient_norm"


class Detectron2Driver:
    """Wraps a few of the trainer's methods on the instance, and puts them back when training ends.

    A detectron2 hook would not do, since it can neither see an exception nor get between backward and the update.
    """

    def __init__(self, trainer: Any, session: Session, stages: DataStages) -> None:
        self.session = session
        self._boundary = session.boundary
        self._trainer = trainer
        self._stages = stages
        self._cfg = getattr(trainer, "cfg", None)
        clipping = value_at(self._cfg, "SOLVER.CLIP_GRADIENTS", {})
        self._clips_by_value = clipping.get("ENABLED") and clipping.get("CLIP_TYPE") == "value"
        self._handled_outside = sys.exc_info()[1]
        """The exception in whose handler the script has started this training, if it has."""
        self._model: Any = None
        self._counts: tuple[Counts, int] | None = None
        self._takes_stock_steps = private.takes_stock_steps(trainer)
        self._undo = ExitStack()
        self._boundary.when_off(self._undo.close)
        session.set_vocabulary(terms_of(self._cfg))
        log_filter = Holder()
        self._undo.callback(log_filter.release)
        log_filter.apply(patches.LOOP_LOG, self._filter_the_log, self)
        self._wrap(trainer, "after_train", self._after_train)
        self._wrap(trainer, "before_step", self._before_step)
        self._wrap(trainer, "run_step", self._run_step)
        self._wrap(trainer, "after_step", self._after_step)
        for owner, name in private.methods_after_backward(trainer):
            self._wrap(owner, name, self._after_backward)

    def start(self) -> None:
        """Runs the pre-flight, in the turn of the hook's `before_train`."""
        with self.session.supervise():
            self._start()

    @contained
    def _start(self) -> None:
        trainer, session = self._trainer, self.session
        agreement.agree_on_config(session, self._cfg)
        files_being_read = check_before_training(
            trainer, session, self._stages, self._follow_model(), takes_stock_steps=self._takes_stock_steps
        )
        parts = session.preflight.run("the loader", private.take_apart, getattr(trainer, "data_loader", None))
        workers = getattr(parts and parts.torch_loader, "num_workers", None)
        is_from_config = workers is not None and value_at(self._cfg, terms_of(self._cfg).loader_workers) == workers
        setup = Setup(
            loop=Loop.STOCK_TRAINER if self._takes_stock_steps else Loop.TRAINER,
            scaler=getattr(private.loop_of(trainer), "grad_scaler", None),
            last_iteration=trainer.max_iter - 1,
            shuffle=session.preflight.run("the sampler", private.shuffle_of, getattr(trainer, "data_loader", None)),
            files_being_read=files_being_read,
            mapper_timer=times_of(parts.mappers[0]) if parts and parts.maps else None,
            loader_workers=workers,
            workers_key=None if is_from_config else "the num_workers that your loader is built with",
            saved_before=partial(saved_before, output_dir_in(self._cfg), trainer.start_iter, time.time()),
            saved_modules=partial(resuming.modules_saved_by, trainer),
            save_last_good=partial(save_last_good, trainer),
            slow_code=private.slow_code,
        )
        session.start(setup)
        for checkpointer in private.checkpointers_of(trainer):
            self._wrap(checkpointer, "save", session.save_if_finite)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        wrap_method(owner, name, wrapper, self._undo, self._boundary)

    def _follow_model(self) -> torch.nn.Module:
        """Attaches the trainer's current model, and returns it without its wrappers."""
        self._model = self._trainer.model
        adapter = Detectron2Adapter(self._model, self._cfg, self.session.preflight.output_dir)
        self.session.attach(self._model, adapter)
        return adapter.module

    def _before_step(self, run_hooks: Callable[[], None]) -> None:
        """Begins the step after the other hooks. A trainer may take its steps by a method other than `run_step`."""
        with self.session.supervise(iteration=self._trainer.iter):
            run_hooks()
            self._begin_step()

    def _run_step(self, run_step: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        is_begun = self.session.progress.in_step
        with self.session.supervise():
            if not is_begun:
                self._begin_step()
            result = run_step(*arguments, **keywords)
            self._end_step()
        return result

    def _after_step(self, run_hooks: Callable[[], None]) -> None:
        with self.session.supervise(iteration=self._trainer.iter):
            self._end_step()
            run_hooks()

    @contained
    def _begin_step(self) -> None:
        if self._trainer.model is not self._model:  # a later hook has wrapped or replaced it
            self._follow_model()
        self.session.begin_step(self._trainer.iter)
        if self.session.step.number == 1:  # by now every hook has had its turn to restore something
            resuming.check_resume(self._trainer, self.session)
        if self._clips_by_value and isinstance(self._trainer.optimizer, torch.optim.Optimizer):
            wrap_method(self._trainer.optimizer, "step", self._update_used_only, self.session.step.undo, self._boundary)

    @contained
    def _end_step(self) -> None:
        """Ends the current step, if there is one."""
        if self.session.progress.in_step:
            self.session.end_step()
            if storage := getattr(self._trainer, "storage", None):
                self._put_scalars(storage)

    def _put_scalars(self, storage: Any) -> None:
        """Logs the gradient norm, and the counts when they change or a writer is due, since the storage keeps all."""
        norm, is_due = self.session.run.history.current.gradient_norm, private.writer_is_due(self._trainer)
        if norm is not None and math.isfinite(norm):  # mixed precision overflows now and then in a healthy run
            storage.put_scalar(_NORM, norm)
        elif is_due and _NORM in storage.latest():  # or metrics.json would get a line with no loss, for an older step
            storage.put_scalar(_NORM, storage.latest()[_NORM][0])
        counts, warnings = self.session.totals, self.session.warning_count
        if (counts, warnings) != self._counts or is_due:
            self._counts = replace(counts), warnings
            for name, count in {**asdict(counts), "warnings": warnings}.items():
                storage.put_scalar(f"guard/{name}", count, smoothing_hint=False)

    def _update_used_only(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Hides the parameters with no gradient from an update. detectron2's clipping by value would crash on them."""
        if self.session.vote_is_due:
            self.session.after_backward()
        with ExitStack() as undo:
            for group in self._trainer.optimizer.param_groups:
                undo.callback(group.update, params=group["params"])
                group["params"] = [parameter for parameter in group["params"] if parameter.grad is not None]
            return step(*arguments, **keywords)

    def _after_backward(self, write_metrics: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Checks the step just before detectron2 gathers its losses, and would raise on one that is not finite."""
        session = self.session
        metrics = arguments[0] if arguments and isinstance(arguments[0], (dict, Mapping)) else None
        if session.vote_is_due:
            method = write_metrics.__wrapped__
            # Another writer may be given metrics that are no losses, and that may well be NaN.
            is_stock = getattr(method, "__qualname__", "").startswith(SimpleTrainer.__name__ + ".")
            raises = private.may_raise_on_bad_loss(method)
            session.after_backward(metrics if is_stock else None, logged_as=metrics or (), loop_raises=raises)
            if metrics is not None and (missing := session.step.missing_losses):
                arguments = ({**metrics, **dict.fromkeys(missing, torch.zeros(()))}, *arguments[1:])
        # It would raise on this step's losses. All ranks leave out its gather together.
        return None if session.step.skipping and metrics is not None else write_metrics(*arguments, **keywords)

    def _after_train(self, after_train: Callable[[], None]) -> None:
        """Closes the session. detectron2 calls this in a `finally`, so it also sees a fatal exception."""
        error = sys.exc_info()[1]
        with self._undo:
            if error is None or error is self._handled_outside:
                with self.session.supervise():
                    after_train()
                    self._boundary.call(self.session.close)
                return
            stop = self.session.fail(error)
            if not self.session.has_failed:
                return after_train()
            # After a failure, an evaluation would wait for ranks that are gone, and no hook may hide the cause.
            with private.hooks_without(self._trainer, EvalHook), suppress(Exception):
                after_train()
            if stop is not error:
                raise stop from None

    def _filter_the_log(self) -> Undo:
        """Drops the traceback that the loop logs for an exception, where the guard has a better account of it."""

        def is_worth_logging(record: logging.LogRecord) -> bool:
            return not (record.exc_info and (self.session.has_failed or isinstance(record.exc_info[1], GuardError)))

        _LOOP_LOGGER.addFilter(is_worth_logging)
        return partial(_LOOP_LOGGER.removeFilter, is_worth_logging)
