"""Tells when each parameter's accumulator is about to run."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.core.weak import weak
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime.boundary import Boundary, shared


class Arrivals:
    """Hooks every parameter of a reducer, either on its accumulator or, for one pass, on its tensor.

    A hook on a node costs a call into Python for as long as the node lives, even after its removal. One on a tensor
    can go without a trace, so a pass that may be the only one to be watched gets those.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        accumulators: Sequence[Any],
        tell: Callable[[int, Any], None],
        boundary: Boundary,
    ) -> None:
        """Takes the method `tell`, held weakly, which gets a parameter's index and its gradient, or None."""
        self._parameters, self._accumulators, self._tell = parameters, accumulators, weak(tell)
        self._node_hook = boundary.hook(self._on_node)
        self._tensor_hook = boundary.hook(self._on_tensor)
        self._handles: list[Any] = []
        self._is_trial = False
        weakref.finalize(self, shared.call, remove_all, self._handles)

    @property
    def are_watched(self) -> bool:
        return bool(self._handles)

    def watch_on_trial(self) -> None:
        """Hooks the tensors, for a first pass after which the hooks may well go again."""
        self._is_trial = True
        for index, parameter in enumerate(self._parameters):
            hook = partial(self._tensor_hook, index)
            self._handles.append(parameter.register_hook(torch.utils.hooks.unserializable_hook(hook)))

    def watch(self) -> None:
        """Hooks the accumulators. Never call it from inside one of the hooks of `watch_on_trial`."""
        if self._is_trial or not self._handles:
            self.stop()
            for index, accumulator in enumerate(self._accumulators):
                self._handles.append(accumulator.register_prehook(partial(self._node_hook, index)))

    def stop(self) -> None:
        remove_all(self._handles)
        if self._is_trial:
            self._is_trial = False
            torch_private.forget_removed_gradient_hooks(self._parameters)

    def _on_tensor(self, index: int, gradient: Any) -> None:
        """Passes on a tensor's gradient, except under `autograd.grad`, where nothing is accumulated."""
        if torch_private.is_accumulating(self._accumulators[index]):
            self._tell(index, gradient)

    def _on_node(self, index: int, gradients: Sequence[Any]) -> None:
        self._tell(index, gradients[0])


def remove_all(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
