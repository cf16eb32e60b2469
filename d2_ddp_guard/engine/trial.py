"""Lets an optimizer try an update with gradients that are not finite, since its `step` may mend them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from d2_ddp_guard.pytorch.finite import not_finite, with_nan_or_plus_inf
from d2_ddp_guard.pytorch.walk import GO_DEEPER, rebuilt, tensors_in


class UpdateTrial:
    """Keeps the weights and the optimizer's state on the host, from just before an update, so it can be undone."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._spoilt_before = [(find, set(find(self._tensors()))) for find in (not_finite, with_nan_or_plus_inf)]
        self._values = [(each, each.detach().to("cpu", copy=True)) for _, each in self._tensors()]
        self._state = {key: rebuilt(state, _same_leaves) for key, state in optimizer.state.items()}
        self._options = [{**group} for group in optimizer.param_groups]

    def has_spoilt_anything(self) -> bool:
        """True if the update has put NaN or an infinity into a weight, or into state that a later update would apply.

        A tensor that held -inf already, as a mask does, is spoilt only by NaN or +inf.
        """
        return any(not before.issuperset(find(self._tensors())) for find, before in self._spoilt_before)

    def undo(self) -> None:
        for tensor, before in self._values:
            tensor.data.copy_(before)
        self.optimizer.state.clear()
        self.optimizer.state.update(self._state)
        for group, options in zip(self.optimizer.param_groups, self._options, strict=False):
            group.update(options)

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        parameters = (each for group in self.optimizer.param_groups for each in group["params"])
        for index, parameter in enumerate(parameters):
            if not torch.nn.parameter.is_lazy(parameter):
                held = [parameter, *tensors_in(self.optimizer.state.get(parameter, {}))]
                yield from ((f"{index}.{place}", each) for place, each in enumerate(held))


def _same_leaves(value: Any) -> Any:
    return GO_DEEPER if type(value) in (dict, list) else value
