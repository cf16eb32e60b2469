"""The hook that a config names."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.mm import private
from d2_ddp_guard.mm.session import Session
from d2_ddp_guard.step.guard import Guard


@HOOKS.register_module()
class GuardHook(Hook):
    """Guards a Runner's training: its datasets, its batches, its DDP wrapper and every step.

    Args:
        output_dir: where the findings log goes; the default is the runner's `work_dir`.
        num_classes: labels must be below it. It is read from MMDetection's own detectors.
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`.
    """

    def __init__(self, *, output_dir: str | None = None, num_classes: int | None = None, **settings: Any) -> None:
        self._settings = Settings(enabled=True).updated(settings)  # a typo should fail before the data is loaded
        self._output_dir, self._num_classes = output_dir, num_classes
        self._undo = ExitStack()
        self.guard: Guard | None = None
        """The guard of the current or last training; its `findings` are all that this rank reported."""

    def before_run(self, runner: Any) -> None:
        """Also called before a run that only validates or tests, which the guard leaves alone."""
        self._undo.close()
        loop = private.built_train_loop(runner)
        is_first = next(hook for hook in runner.hooks if isinstance(hook, GuardHook)) is self
        if loop is None or not is_first:
            return
        if not self._settings.enabled:
            runner.logger.warning("GuardHook has enabled=False, so this run is not guarded.")
            return
        self._undo.enter_context(private.wrapped(loop, "run", partial(self._run, runner)))

    def after_run(self, runner: Any) -> None:
        self._undo.close()

    def _run(self, runner: Any, run: Callable[[], Any]) -> Any:
        """No hook can see an exception, so the guard stands around the whole loop."""
        output_dir = self._output_dir or runner.work_dir
        self.guard = Guard(output_dir=output_dir, **vars(self._settings))
        with self._undo, self.guard:
            return Session(runner, self.guard, self._num_classes).run(run)
