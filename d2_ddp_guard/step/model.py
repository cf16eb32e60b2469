"""Describes the model under a guard: its wrappers, its parameters and its device."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.ddp.forward_guard import own_step_methods
from d2_ddp_guard.runtime.module_calls import is_compiled_in_place
from d2_ddp_guard.runtime.module_hooks import ModuleHook

# Walking a model's modules takes as long as all the rest, so new parameters and buffers are looked for only so often.
_REFRESH_PERIOD = 50


def unwrap(model: Any) -> tuple[DistributedDataParallel | None, torch.nn.Module]:
    """Returns the DDP wrapper, if any, and the bare module. `torch.compile` may stand outside or inside the wrapper."""
    outer = getattr(model, "_orig_mod", model)
    wrapper = outer if isinstance(outer, DistributedDataParallel) else None
    inner = wrapper.module if wrapper else outer
    return wrapper, getattr(inner, "_orig_mod", inner)


class GuardedModel:
    """The model as the user gave it (`outer`), its DDP wrapper, the bare module, and the hooks for its forward."""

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
        """Lists the parameters again, since the script may have added or moved some."""
        self.parameters = list(self.module.parameters())
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.is_sharded = any(hasattr(each, "to_local") for each in self.parameters)
        self._ids = set(map(id, self.parameters))
        self.trainable_count = sum(each.requires_grad for each in self.parameters)
        kinds = {(type(each), each.device, each.dtype) for each in self.parameters}
        is_plain = all(kind is torch.nn.Parameter and dtype.is_floating_point for kind, _, dtype in kinds)
        self.is_uniform = len(kinds) == 1 and is_plain
        """True if all parameters are plain floats of one dtype, on one device."""

    def is_updated_by(self, optimizer: torch.optim.Optimizer) -> bool:
        for group in optimizer.param_groups:  # noqa: SIM110 (a generator costs more than the usual first hit)
            if not self._ids.isdisjoint(map(id, group["params"])):
                return True
        return False

    def has_any_parameter(self, ids: set[int]) -> bool:
        """True if the model had a parameter with one of these ids when they were last listed."""
        return not self._ids.isdisjoint(ids)


def is_time_to_refresh(step_number: int) -> bool:
    return step_number % _REFRESH_PERIOD == 0 or step_number <= 2


def next_refresh(step_number: int) -> int:
    return step_number + 1 if step_number < 2 else step_number + _REFRESH_PERIOD - step_number % _REFRESH_PERIOD
