"""Tells when each parameter's accumulator is about to run."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.ddp.hooks import remove_all, weak
from d2_ddp_guard.pytorch import torch_private


class Arrivals:
    """A hook on a node costs a call into Python for as long as the node lives, even after its removal. One on a tensor
    can go without a trace, so a pass that may be the only one to be watched gets those."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], accumulators: Sequence[Any], tell: Callable[[int, Any], None]
    ) -> None:
        """`tell` gets a parameter's index and its gradient, which may be None."""
        self._parameters, self._accumulators, self._tell = parameters, accumulators, tell
        self._handles: list[Any] = []
        self._is_trial = False
        weakref.finalize(self, remove_all, self._handles)

    @property
    def are_watched(self) -> bool:
        return bool(self._handles)

    def watch_on_trial(self) -> None:
        self._is_trial = True
        for index, parameter in enumerate(self._parameters):
            hook = partial(weak(self._on_tensor), index)
            self._handles.append(parameter.register_hook(torch.utils.hooks.unserializable_hook(hook)))

    def watch(self) -> None:
        """Never from inside a hook of a trial."""
        if self._is_trial or not self._handles:
            self.stop()
            for index, accumulator in enumerate(self._accumulators):
                self._handles.append(accumulator.register_prehook(partial(_on_node, self._tell, index)))

    def stop(self) -> None:
        remove_all(self._handles)
        if self._is_trial:
            self._is_trial = False
            torch_private.forget_removed_gradient_hooks(self._parameters)

    def _on_tensor(self, index: int, gradient: Any) -> None:
        """It is also called under `autograd.grad`, where nothing is accumulated."""
        if torch_private.is_accumulating(self._accumulators[index]):
            self._tell(index, gradient)


def _on_node(tell: Callable[[int, Any], None], index: int, gradients: Sequence[Any]) -> None:
    tell(index, gradients[0])
