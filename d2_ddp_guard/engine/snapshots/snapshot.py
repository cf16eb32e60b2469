"""Copies weights and optimizer state to the host, and puts them back."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from d2_ddp_guard.pytorch.walk import into_containers, rebuilt

Tensors = Mapping[Any, torch.Tensor]


class _Stored(NamedTuple):
    values: torch.Tensor
    device: torch.device


class Snapshot:
    """Holds the values of some tensors, and the state of some optimizers, on the host. It keeps no device memory.

    It takes over the host memory of `reuse`, which is faster than allocating it anew.
    """

    def __init__(self, tensors: Tensors, optimizers: Iterable[Optimizer] = (), reuse: "Snapshot | None" = None) -> None:
        self._copies: list[torch.Tensor] = []
        self._spare: Iterator[torch.Tensor] = iter(reuse._copies if reuse else ())
        self.values = {key: self._copy(each) for key, each in tensors.items()}
        self._states = weakref.WeakKeyDictionary(
            {each: {key: rebuilt(state, self._store) for key, state in each.state.items()} for each in optimizers}
        )
        self._spare = iter(())

    def restore(self, tensors: Tensors, optimizers: Iterable[Optimizer] = ()) -> None:
        """Writes the stored values into `tensors`. An optimizer that is newer than the snapshot loses its state."""
        for key, tensor in tensors.items():
            if key in self.values and self.values[key].shape == tensor.shape:
                tensor.data.copy_(self.values[key])  # bypasses the version counter: backward may still run
        for optimizer in optimizers:
            optimizer.state.clear()
            optimizer.state.update({key: rebuilt(it, _load) for key, it in self._states.get(optimizer, {}).items()})

    def _store(self, value: Any) -> Any:
        return _Stored(self._copy(value), value.device) if isinstance(value, torch.Tensor) else into_containers(value)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        spare = next(self._spare, None)
        if spare is not None and _kind_of(spare) == _kind_of(tensor) and not tensor.is_sparse:
            self._copies.append(spare.copy_(tensor.detach()))
        else:
            self._copies.append(tensor.detach().to("cpu", copy=True))
        return self._copies[-1]


def tensors_of(module: torch.nn.Module, optimizers: Iterable[Optimizer] = ()) -> dict[Any, torch.Tensor]:
    """Returns a module's parameters and buffers by name, and by id whatever else the optimizers train."""
    named: dict[Any, torch.Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    own = set(map(id, named.values()))
    trained = (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
    named |= {id(each): each for each in trained if id(each) not in own}
    return {key: each for key, each in named.items() if not (torch.nn.parameter.is_lazy(each) or each.is_meta)}


def _kind_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.layout


def _load(value: Any) -> Any:
    return value.values.to(value.device, copy=True) if isinstance(value, _Stored) else into_containers(value)
