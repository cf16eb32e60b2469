"""Follows the targets to the module that consumes them: a criterion, or a detector inside the model."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.core.weak import weak
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.screen import record_truths
from d2_ddp_guard.runtime.module_calls import watch_all_calls
from d2_ddp_guard.runtime.module_hooks import ModuleHook
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.state import StepState

STEPS_OF_SEARCH = 2


class TargetRoute:
    """Finds the consumer of the targets in the first steps, and from then on screens that module's calls."""

    def __init__(self, runner: Runner, screen: Callable[[Call], Call], keep_losses: Callable[[Any], None]) -> None:
        """Holds the two methods weakly, since a guard that is dropped must close at once."""
        self._runner = runner
        self._screen = weak(screen)
        self._keep_losses = weak(keep_losses)
        self.hooks: tuple[ModuleHook, ...] = ()
        """The hooks on the consumer, once one has been found."""
        self._is_searching = False
        self._is_shared = False
        """True if the consumer gets the very targets that the model got. They are then screened at the model, which may
        use the labels before its criterion does, as for denoising queries."""

    @property
    def consumer(self) -> torch.nn.Module | None:
        return self.hooks[0].module if self.hooks else None

    def hook(self, step: StepState) -> None:
        """Hooks the consumer until the step ends."""
        for hook, method in zip(self.hooks, (self._before, self._after), strict=False):
            hook.install(method, step.undo, step.run.boundary)

    def leaves_it_to_the_model(self, step: StepState, call: Call) -> bool:
        """True if the model's own call is the one to screen."""
        if self.hooks or not step.run.adapter.screens_forward:
            return bool(self.hooks) and self._is_shared
        is_compiled = step.run.model.outer not in (step.run.model.wrapper, step.run.model.module)
        if step.number <= STEPS_OF_SEARCH and not is_compiled and self._runner.ask("expects_consumer", call):
            self.search(step)
            return False
        return True

    def search(self, step: StepState) -> None:
        """Offers all calls of modules to the adapter, until the step ends. It is for the first steps alone."""
        if not (self.hooks or self._is_searching):
            self._is_searching = True
            step.undo.callback(setattr, self, "_is_searching", False)
            step.undo.callback(watch_all_calls(partial(step.run.boundary.call, self._offer, step)))

    def _offer(self, step: StepState, module: torch.nn.Module, *call: Any) -> None:
        is_due = not self.hooks and torch.is_grad_enabled() and module is not step.run.model.module
        if is_due and self._runner.ask("takes_consumer", module, Call(*call)):
            self.hooks = ModuleHook(module, before=True), ModuleHook(module)
            self._is_shared = False
            if self._runner.ask("has_read", Call(*call)):
                record_truths(step, [], 0)
                self._screen(Call(*call))  # once more, now that it is known what they must be
                self._is_shared = True
            self.hook(step)

    def _before(self, *given: Any) -> Call | None:
        call = Call(*given)
        if self._is_shared and self._runner.ask("has_read", call):
            return None
        return None if (screened := self._screen(call)) is call else screened

    def _after(self, _inputs: Any, output: Any) -> None:
        self._keep_losses(output)
