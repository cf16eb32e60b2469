"""What a guard sees of the model in one step: its inputs, losses, gradients and buffers."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.finite import is_finite, not_finite, values_of
from d2_ddp_guard.step.checks.buffers import BufferWatch
from d2_ddp_guard.step.checks.gradients import GradientWatch
from d2_ddp_guard.step.state import MOST_FORWARDS, Forward

# Walking a model's modules takes as long as all the rest, so new parameters and buffers are looked for only so often.
_REFRESH_PERIOD = 50


class ModelWatch:
    def __init__(self, model: torch.nn.Module, *, may_skip: bool) -> None:
        wrapper = getattr(model, "_orig_mod", model)  # torch.compile, outside or inside the wrapper
        self.wrapper = wrapper if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel) else None
        inner = self.wrapper.module if self.wrapper else wrapper
        self.module: torch.nn.Module = getattr(inner, "_orig_mod", inner)
        self.moves_inputs = bool(self.wrapper and self.wrapper.device_ids)
        self.gradients = GradientWatch(self.module)
        self.buffers = BufferWatch(self.module, everything=may_skip)
        self.forwards: list[Forward] = []
        self.losses: dict[str, torch.Tensor] = {}
        self.had_backward = False
        """Since the last vote. Known only where `after_forward` was asked to tell."""
        self.device = next((each.device for each in self.module.parameters()), torch.device("cpu"))
        self.takes_hooks = not (isinstance(model, torch.jit.ScriptModule) or torch_private.is_compiled_in_place(model))
        self._began_not_finite = set(not_finite(self.module.named_buffers(remove_duplicate=False)))

    def begin_step(self, steps: int) -> None:
        self.end_step()
        if steps % _REFRESH_PERIOD == 0 or steps <= 2:
            self.gradients.refresh()
            self.buffers.refresh()
            self.device = next((each.device for each in self.module.parameters()), self.device)

    def end_step(self) -> None:
        self.forwards, self.losses, self.had_backward = [], {}, False
        self.buffers.forget()

    def record(self, arguments: tuple[Any, ...], keywords: dict[str, Any], first_image: int) -> Forward | None:
        if not torch.is_grad_enabled() or len(self.forwards) >= MOST_FORWARDS:
            return None
        if not self.forwards:
            self.buffers.save()
        self.forwards.append(Forward.of(arguments, keywords, self.device.type, first_image))
        return self.forwards[-1]

    def after_forward(self, output: Any, *, tell_of_backward: bool) -> None:
        for name, value in (output if isinstance(output, Mapping) else {"loss": output}).items():
            if isinstance(value, torch.Tensor) and value.requires_grad and value.numel() == 1:
                self.losses[name] = value.detach()
                if tell_of_backward and value.grad_fn:
                    value.grad_fn.register_prehook(self._on_backward)

    def spoilt_tensors(self) -> tuple[list[str], list[str]]:
        """Those that a checkpoint would hold and are not finite, and all of them."""
        state = self.module.state_dict(keep_vars=True)

        def is_spoilt(name: str) -> bool:
            """A mask, or a quantisation observer, holds infinities on purpose."""
            is_learnt = state[name].requires_grad or "running_" in name
            return is_learnt or (name not in self._began_not_finite and _holds_nan(state[name]))

        return list(filter(is_spoilt, not_finite(state.items()))), list(state)

    def _on_backward(self, _: Any) -> None:
        self.had_backward = True


def _holds_nan(tensor: torch.Tensor) -> bool:
    return not is_finite(tensor) and bool(values_of(tensor).isnan().any())


class _OnlyFor:
    def __init__(self, module: torch.nn.Module, hook: Callable[..., Any]) -> None:
        self._module, self._hook = module, hook

    def __call__(self, caller: torch.nn.Module, *arguments: Any) -> Any:
        return self._hook(*arguments) if caller is self._module else None

    def __reduce__(self) -> tuple[Any, ...]:
        # Logging at level 0 takes any arguments and does nothing, and it unpickles where the guard is not installed.
        return partial, (logging.getLogger("d2_ddp_guard").log, logging.NOTSET)


def only_for(module: torch.nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    """A module hook that does nothing in a copy or a pickle of the module."""
    return _OnlyFor(module, hook)
