"""Drives a `Session` from an MMEngine training loop."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, ValLoop
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import not_checked
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.integrations.mm.adapter import MMDetectionAdapter
from d2_ddp_guard.integrations.mm.preflight import check_before_training
from d2_ddp_guard.pytorch.torch_private import never_compiled
from d2_ddp_guard.runtime.objects import wrap_method
from d2_ddp_guard.step.plain.mm_heads import heads_of
from d2_ddp_guard.step.state import Loop, Setup

_SLOW_CODE = {Evaluator.evaluate.__code__: True, ValLoop.run.__code__: False}


class MMEngineDriver:
    """Runs the pre-flight, and wraps a few of the runner's methods until `undo` closes.

    MMEngine has no hook between backward and the update. Every `train_step`, with a wrapper or without, gets there
    through its optimizer wrapper's `backward`, so the step's vote follows that: before gradients are unscaled or
    clipped, and also in the steps that only accumulate.
    """

    def __init__(self, runner: Any, session: Session, num_classes: int | None, undo: ExitStack) -> None:
        self._runner = runner
        self._session = session
        self._pause = undo.enter_context(ExitStack())
        heads = heads_of(runner.model.module if is_model_wrapper(runner.model) else runner.model, num_classes)
        session.set_vocabulary(MMDetectionAdapter.terms)
        self._adapter = MMDetectionAdapter(runner, heads.narrowest, check_before_training(runner, session, heads))
        self._follow_model()
        several = isinstance(runner.optim_wrapper, OptimWrapperDict)
        scaler = None if several else getattr(runner.optim_wrapper, "loss_scaler", None)
        session.start(Setup(loop=Loop.TRAINER, scaler=scaler, slow_code=_SLOW_CODE.copy))
        wrap_method(runner, "save_checkpoint", self._save, undo, session.boundary)
        wrap_method(runner, "call_hook", self._call_hooks, undo, session.boundary)
        for optim_wrapper in runner.optim_wrapper.values() if several else [runner.optim_wrapper]:
            wrap_method(optim_wrapper, "backward", self._backward, undo, session.boundary)

    def _follow_model(self) -> None:
        self._model = model = self._runner.model
        # MMSeparateDistributedDataParallel is one by its type only.
        if is_model_wrapper(model) and not (isinstance(model, DistributedDataParallel) and hasattr(model, "reducer")):
            why = f"{type(model).__name__} is not one DistributedDataParallel"
            self._session.preflight.report([not_checked("unused parameters and drift", why)])
            model = model if hasattr(model, "sharding_strategy") else model.module
        self._session.attach(model, self._adapter)

    def _call_hooks(self, call_hooks: Callable[..., None], fn_name: str, **keywords: Any) -> None:
        """Wraps all hooks, whatever their priority, so that none of them saves or logs a step that has not passed."""
        self._pause.close()
        if fn_name == "after_train_iter":
            self._session.end_step()
        elif fn_name != "before_train_iter":
            self._stop_awaiting_batch()
        call_hooks(fn_name, **keywords)
        if fn_name == "before_train_iter":
            self._take_batch(keywords.get("data_batch"))
        elif fn_name == "after_train_iter":
            self._await_batch(self._runner.iter + 1)
        elif fn_name == "before_train_epoch":
            if self._runner.iter and isinstance(self._runner.train_loop, IterBasedTrainLoop):
                self._pause.enter_context(self._session.paused())  # on resuming, it first reads every earlier batch
            else:
                self._await_batch(self._runner.iter)

    def _await_batch(self, iteration: int) -> None:
        """Begins the next step early. The loop loads a batch before it tells any hook, and that belongs to the step."""
        self._session.begin_step(iteration)

    def _stop_awaiting_batch(self) -> None:
        """Takes back a step that was begun early, since the loop has turned to something else."""
        if self._session.progress.step_phase is Phase.DATA:
            self._session.cancel_step()

    def _take_batch(self, batch: Any) -> None:
        if self._runner.model is not self._model:  # a hook has wrapped or replaced it
            self._stop_awaiting_batch()
            self._follow_model()
        if self._session.progress.step_phase is not Phase.DATA:
            self._session.begin_step(self._runner.iter)
        self._session.screen(batch)

    def _save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._runner.rank == 0:  # the others write nothing
            self._session.before_saving()
        with self._session.paused():
            return save(*arguments, **keywords)

    @never_compiled
    def _backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        result = backward(loss, *arguments, **keywords)
        if self._session.progress.in_step and self._session.progress.step_phase is not Phase.DATA:
            # Each rank logs its own terms, so their names need not agree.
            self._session.after_backward(logged_as=["loss"], total=loss)
        return result
