"""The model under a guard, without its wrappers."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.pytorch import torch_private

# Walking a model's modules takes as long as all the rest, so new parameters and buffers are looked for only so often.
_REFRESH_PERIOD = 50


class GuardedModel:
    def __init__(self, model: torch.nn.Module | None) -> None:
        self.outer = torch.nn.Module() if model is None else model
        wrapper = getattr(self.outer, "_orig_mod", self.outer)  # torch.compile, outside or inside the wrapper
        self.wrapper = wrapper if isinstance(wrapper, DistributedDataParallel) else None
        inner = self.wrapper.module if self.wrapper else wrapper
        self.module: torch.nn.Module = getattr(inner, "_orig_mod", inner)
        self.moves_inputs = bool(self.wrapper and self.wrapper.device_ids)
        self.is_given = model is not None
        self.takes_hooks = not (
            isinstance(self.outer, torch.jit.ScriptModule) or torch_private.is_compiled_in_place(self.outer)
        )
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


class OnlyFor:
    """A module hook that does nothing in a copy or a pickle of the module, or while `torch.compile` traces it."""

    def __init__(self, module: torch.nn.Module, hook: Callable[..., Any]) -> None:
        self._module, self._hook = module, hook

    def __call__(self, caller: torch.nn.Module, *arguments: Any) -> Any:
        return None if torch_private.is_compiling() or caller is not self._module else self._hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at level 0 takes any arguments and does nothing, and it unpickles where the guard is not installed.
        return partial, (logging.getLogger("d2_ddp_guard").log, logging.NOTSET)
