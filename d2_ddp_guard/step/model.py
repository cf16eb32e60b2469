"""The model under a guard, without its wrappers."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.ddp.forward_guard import own_step_methods
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime.module_calls import is_compiled_in_place

# Walking a model's modules takes as long as all the rest, so new parameters and buffers are looked for only so often.
_REFRESH_PERIOD = 50


def unwrap(model: Any) -> tuple[DistributedDataParallel | None, torch.nn.Module]:
    """`torch.compile` may stand outside or inside the wrapper."""
    outer = getattr(model, "_orig_mod", model)
    wrapper = outer if isinstance(outer, DistributedDataParallel) else None
    inner = wrapper.module if wrapper else outer
    return wrapper, getattr(inner, "_orig_mod", inner)


class GuardedModel:
    def __init__(self, model: torch.nn.Module | None, *, is_called_by_driver: bool = False) -> None:
        self.outer = torch.nn.Module() if model is None else model
        self.wrapper, self.module = unwrap(self.outer)
        self.moves_inputs = bool(self.wrapper and self.wrapper.device_ids)
        is_script = isinstance(self.outer, torch.jit.ScriptModule)
        self.takes_hooks = is_called_by_driver or not (is_script or is_compiled_in_place(self.outer))
        is_hooked = model is not None and self.takes_hooks and not is_called_by_driver
        called = self.module if self.wrapper and own_step_methods(type(self.wrapper)) else self.outer
        self.hooks = (ModuleHook(called, before=True), ModuleHook(called)) if is_hooked else ()
        self.refresh()

    def refresh(self) -> None:
        self.parameters = list(self.module.parameters())
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.is_sharded = any(hasattr(each, "to_local") for each in self.parameters)
        self._ids = set(map(id, self.parameters))

    def is_updated_by(self, optimizer: torch.optim.Optimizer) -> bool:
        return any(id(each) in self._ids for group in optimizer.param_groups for each in group["params"])


def is_time_to_refresh(step_number: int) -> bool:
    return step_number % _REFRESH_PERIOD == 0 or step_number <= 2


def next_refresh(step_number: int) -> int:
    return step_number + 1 if step_number < 2 else step_number + _REFRESH_PERIOD - step_number % _REFRESH_PERIOD


class ModuleHook:
    """A forward hook that lasts for one step, and acts only on the thread that takes that step.

    Deep copies and pickles of its module leave it out. It does nothing in a clone that shares the module's hooks, or
    while a compiler traces it. It comes back under the same key in each step, or every step would compile again.
    """

    def __init__(self, module: torch.nn.Module, *, before: bool = False) -> None:
        self._module, self._before = module, before
        self._hook: Callable[..., Any] | None = None
        register_before = partial(module.register_forward_pre_hook, with_kwargs=True)
        self._handle = register_before(self) if before else module.register_forward_hook(self)
        self._handle.remove()

    def install(self, hook: Callable[..., Any], undo: ExitStack) -> None:
        self._hook, self._thread = hook, threading.get_ident()
        torch_private.put_hook_back(self._module, self._handle.id, self, before=self._before)
        self._show_to_copies = torch_private.leave_out_of_copies(self._module, _is_module_hook)
        undo.callback(self._remove)

    def _remove(self) -> None:
        self._hook = None
        self._handle.remove()
        self._show_to_copies()

    def __call__(self, caller: torch.nn.Module, *arguments: Any) -> Any:
        is_idle = torch_private.is_traced() or caller is not self._module or torch_private.is_capturing()
        if is_idle or self._hook is None or self._thread != threading.get_ident():
            return None
        return self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # For a table of hooks that the script has copied by hand.
        # Logging at level 0 takes any arguments and does nothing, and it unpickles where the guard is not installed.
        return partial, (logging.getLogger("d2_ddp_guard").log, logging.NOTSET)


def _is_module_hook(hook: object) -> bool:
    return type(hook) is ModuleHook
