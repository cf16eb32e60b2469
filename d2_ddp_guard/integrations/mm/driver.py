"""Drives a `Guard` from an MMEngine training loop."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from mmengine.evaluator import Evaluator
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop, ValLoop
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import not_checked
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.mm.adapter import MMDetectionAdapter
from d2_ddp_guard.integrations.mm.preflight import check_before_training
from d2_ddp_guard.pytorch.torch_private import never_compiled
from d2_ddp_guard.runtime.patching import wrap_method
from d2_ddp_guard.step.plain.mm_heads import heads_of
from d2_ddp_guard.step.state import Setup

_SLOW_CODE = {Evaluator.evaluate.__code__: True, ValLoop.run.__code__: False}


class MMEngineDriver:
    """MMEngine has no hook between backward and the update. Every `train_step`, with a wrapper or without,
    gets there through its optimizer wrapper's `backward`, so the step's vote follows that: before gradients
    are unscaled or clipped, and also in the steps that only accumulate."""

    def __init__(self, runner: Any, guard: Guard, num_classes: int | None) -> None:
        self._runner, self._guard, self._num_classes = runner, guard, num_classes
        self._awaits_batch = self._in_step = False

    def run(self, run_loop: Callable[[], Any]) -> Any:
        runner, guard = self._runner, self._guard
        heads = heads_of(runner.model.module if is_model_wrapper(runner.model) else runner.model, self._num_classes)
        guard.set_vocabulary(MMDetectionAdapter.terms)
        self._adapter = MMDetectionAdapter(runner, heads.narrowest, check_before_training(runner, guard, heads))
        self._follow_model()
        several = isinstance(runner.optim_wrapper, OptimWrapperDict)
        scaler = None if several else getattr(runner.optim_wrapper, "loss_scaler", None)
        guard.start(Setup(scaler=scaler, is_trainer=True, slow_code=_SLOW_CODE.copy))
        with ExitStack() as undo:
            self._pause = undo.enter_context(ExitStack())
            wrap_method(runner, "save_checkpoint", self._save, undo)
            wrap_method(runner, "call_hook", self._call_hooks, undo)
            for optim_wrapper in runner.optim_wrapper.values() if several else [runner.optim_wrapper]:
                wrap_method(optim_wrapper, "backward", self._backward, undo)
            return run_loop()

    def _follow_model(self) -> None:
        self._model = model = self._runner.model
        # MMSeparateDistributedDataParallel is one by its type only.
        if is_model_wrapper(model) and not (isinstance(model, DistributedDataParallel) and hasattr(model, "reducer")):
            why = f"{type(model).__name__} is not one DistributedDataParallel"
            self._guard.preflight.report([not_checked("unused parameters and drift", why)])
            model = model if hasattr(model, "sharding_strategy") else model.module
        self._guard.attach(model, self._adapter)

    def _call_hooks(self, call_hooks: Callable[..., None], fn_name: str, **keywords: Any) -> None:
        """Around all hooks, whatever their priority: none of them saves or logs a step that has not passed."""
        self._pause.close()
        if fn_name == "after_train_iter":
            self._in_step = False
            self._guard.end_step()
        elif fn_name != "before_train_iter":
            self._stop_awaiting_batch()
        call_hooks(fn_name, **keywords)
        if fn_name == "before_train_iter":
            self._take_batch(keywords.get("data_batch"))
        elif fn_name == "after_train_iter":
            self._await_batch(self._runner.iter + 1)
        elif fn_name == "before_train_epoch":
            if self._runner.iter and isinstance(self._runner.train_loop, IterBasedTrainLoop):
                self._pause.enter_context(self._guard.paused())  # on resuming, it first reads every earlier batch
            else:
                self._await_batch(self._runner.iter)

    def _await_batch(self, iteration: int) -> None:
        """The loop loads a batch before it tells any hook, and a fault or a wait there belongs to that step."""
        self._awaits_batch = True
        self._guard.begin_step(iteration)

    def _stop_awaiting_batch(self) -> None:
        if self._awaits_batch:
            self._awaits_batch = False
            self._guard.cancel_step()

    def _take_batch(self, batch: Any) -> None:
        if self._runner.model is not self._model:  # a hook has wrapped or replaced it
            self._stop_awaiting_batch()
            self._follow_model()
        if not self._awaits_batch:
            self._guard.begin_step(self._runner.iter)
        self._awaits_batch, self._in_step = False, True
        self._guard.screen(batch)

    def _save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._runner.rank == 0:  # the others write nothing
            self._guard.before_saving()
        with self._guard.paused():
            return save(*arguments, **keywords)

    @never_compiled
    def _backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        result = backward(loss, *arguments, **keywords)
        if self._in_step:  # each rank logs its own terms, so their names need not agree
            self._guard.after_backward(logged_as=["loss"], total=loss)
        return result
