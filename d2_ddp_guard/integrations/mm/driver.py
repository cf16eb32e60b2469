"""Drives a `Guard` from an MMEngine training loop."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapperDict
from mmengine.runner import IterBasedTrainLoop
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core.patching import wrap_method
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.dist.progress import Phase
from d2_ddp_guard.engine.guard import Guard, only_for
from d2_ddp_guard.integrations.mm.batches import BatchScreen
from d2_ddp_guard.integrations.mm.heads import heads_of
from d2_ddp_guard.integrations.mm.preflight import check_before_training, label_names
from d2_ddp_guard.pytorch.torch_private import never_compiled
from d2_ddp_guard.step.rules.wording import IN_KEYWORDS
from d2_ddp_guard.step.state import Adapter

RATE_KEY = "optim_wrapper.optimizer.lr"


class Driver:
    """MMEngine has no hook between backward and the update. Every `train_step`, with a wrapper or without,
    gets there through its optimizer wrapper's `backward`, so the step's vote follows that: before gradients
    are unscaled or clipped, and also in the steps that only accumulate."""

    def __init__(self, runner: Any, guard: Guard, num_classes: int | None) -> None:
        self._runner, self._guard, self._num_classes = runner, guard, num_classes
        self._progress = guard.job.progress
        self._model: Any = None
        self._losses: dict[str, Any] = {}
        self._awaits_batch = False
        # The forward's arguments are on the device, so each batch is screened before that.
        guard.screens = {"the batch for a replay": self._tie_forward_to_batch}
        guard.job.reporter.reword = IN_KEYWORDS

    def run(self, run_loop: Callable[[], Any]) -> Any:
        runner, guard = self._runner, self._guard
        self._progress.enter(Phase.BETWEEN_STEPS)
        self._progress.steps_are_only_training = True
        guard.adapter = guard.check("the config", _adapter_for, runner) or Adapter("mmdet")
        self._follow_model()
        inner = runner.model.module if is_model_wrapper(runner.model) else runner.model
        heads = heads_of(inner, self._num_classes)
        self._screen = BatchScreen(guard, heads.narrowest, check_before_training(runner, guard, heads))
        several = isinstance(runner.optim_wrapper, OptimWrapperDict)
        scaler = None if several else getattr(runner.optim_wrapper, "loss_scaler", None)
        guard.scaler = scaler if scaler and scaler.is_enabled() else None
        with ExitStack() as undo:
            wrap_method(runner, "save_checkpoint", self._save, undo)
            wrap_method(runner, "call_hook", self._call_hooks, undo)
            for optim_wrapper in runner.optim_wrapper.values() if several else [runner.optim_wrapper]:
                wrap_method(optim_wrapper, "backward", self._backward, undo)
            return run_loop()

    def _follow_model(self) -> None:
        self._model = self._attached = model = self._runner.model
        # MMSeparateDistributedDataParallel is one by its type only.
        if is_model_wrapper(model) and not (isinstance(model, DistributedDataParallel) and hasattr(model, "reducer")):
            why = f"{type(model).__name__} is not one DistributedDataParallel"
            self._guard.job.report([not_checked("unused parameters and drift", why)], on_every_rank=True)
            self._attached = model if hasattr(model, "sharding_strategy") else model.module
        self._guard.attach(self._attached)

    def _call_hooks(self, call_hooks: Callable[..., None], fn_name: str, **keywords: Any) -> None:
        """Around all hooks, whatever their priority: none of them saves or logs a step that has not passed."""
        if fn_name == "before_train_iter":
            call_hooks(fn_name, **keywords)
            self._begin_step(keywords.get("data_batch"))
            return
        if fn_name == "after_train_iter":
            self._guard.end_step()
        elif self._awaits_batch or not self._progress.in_step:
            self._stop_awaiting_batch()
            self._progress.enter(Phase.BETWEEN_STEPS)
            self._guard.job.obey()
        call_hooks(fn_name, **keywords)
        if fn_name == "after_train_iter":
            self._await_batch(self._runner.iter + 1)
        elif fn_name == "before_train_epoch":
            if self._runner.iter and isinstance(self._runner.train_loop, IterBasedTrainLoop):
                self._progress.enter(Phase.IDLE)  # on resuming, it first reads every batch that it has trained on
            else:
                self._await_batch(self._runner.iter)

    def _await_batch(self, iteration: int) -> None:
        """The loop loads a batch before it tells any hook, and a fault or a wait there belongs to that step."""
        self._awaits_batch = True
        self._progress.begin_step(iteration)

    def _stop_awaiting_batch(self) -> None:
        if self._awaits_batch:
            self._awaits_batch = False
            self._progress.cancel_step()

    def _begin_step(self, batch: Any) -> None:
        guard = self._guard
        if self._runner.model is not self._model:  # a hook has wrapped or replaced it
            self._follow_model()
        self._stop_awaiting_batch()
        guard.begin_step(self._runner.iter)
        self._losses = {}
        guard.check("ground truth", self._screen, batch)
        guard.hook_this_step(self._attached.register_forward_hook(only_for(self._attached, self._keep_losses)))
        self._progress.enter(Phase.FORWARD)

    def _tie_forward_to_batch(self, *_: Any) -> None:
        for forward in self._guard.watch.forwards:
            forward.first_image = 0

    def _save(self, save: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._runner.rank == 0:  # the others write nothing
            self._guard.before_saving()
        return save(*arguments, **keywords)

    @never_compiled
    def _keep_losses(self, _inputs: Any, output: Any) -> None:
        """As `parse_losses` does: the other entries, such as "acc", are only logged, and may well be NaN."""
        if isinstance(output, Mapping):
            self._losses = {name: value for name, value in output.items() if "loss" in str(name)}

    @never_compiled
    def _backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        result = backward(loss, *arguments, **keywords)
        losses, self._losses = self._losses, {}
        if self._progress.in_step and not self._awaits_batch:
            # Each rank logs its own terms, so their names need not agree.
            self._guard.after_backward(losses or loss, logged_as=["loss"])
        return result


def _adapter_for(runner: Any) -> Adapter:
    # A pipeline gives images as OpenCV reads them.
    return Adapter(
        "mmdet",
        runner.cfg.to_dict(),
        class_names=label_names(runner),
        is_bgr=True,
        rate_key=RATE_KEY,
        replay_flags=("--config-file", runner.cfg.filename or "YOUR_CONFIG.py"),
    )
