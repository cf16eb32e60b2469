"""Exact tests for NaN and Infinity. They wait for the device, so a healthy step makes none."""

import math
from collections.abc import Iterable
from typing import Any

import torch


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The real numbers that `tensor` holds on this rank, as a dense tensor."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # sharded: reading all of it would be a collective
        tensor = tensor.to_local()
    if tensor.layout is not torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return True
    values = values_of(tensor)
    # A sum is quicker, and is not finite only if some value is not, or on overflow.
    return bool(values.sum().isfinite()) or bool(values.isfinite().all())


def not_finite(named: Iterable[tuple[str, Any]]) -> list[str]:
    return [
        name
        for name, each in named
        if isinstance(each, torch.Tensor) and not torch.nn.parameter.is_lazy(each) and not is_finite(each)
    ]


def norm_of(tensors: Iterable[torch.Tensor]) -> float:
    """In float64, since diverged weights overflow anything less."""
    real = (values_of(each) for each in tensors if not torch.nn.parameter.is_lazy(each) and not each.is_meta)
    return math.hypot(*(float(each.to("cpu" if each.is_mps else each.device).double().norm()) for each in real))
