"""Walks a batch or a model's output. torch's pytree stops at plain objects, such as `Instances` and `Boxes`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

GO_DEEPER = object()
_MOST_LEVELS = 12


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not (callable(value) or isinstance(value, (torch.Tensor, np.ndarray, int)))


def tensors_in(value: Any, levels: int = 8) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [each for part in _opened(value)[0] for each in tensors_in(part, levels - 1)] if levels else []


def rebuilt(value: Any, change: Callable[[Any], Any], levels: int = _MOST_LEVELS) -> Any:
    """A copy of the structure. `change` returns what stands for a value, or `GO_DEEPER`."""
    if (changed := change(value)) is not GO_DEEPER:
        return changed
    if type(value) is dict and levels:
        return {key: rebuilt(part, change, levels - 1) for key, part in value.items()}
    parts, build = _opened(value)
    return build(value, [rebuilt(part, change, levels - 1) for part in parts]) if levels and build else value


def into_containers(value: Any) -> Any:
    """A `change` for `rebuilt` that opens plain dicts, lists and tuples, and keeps everything else as it is."""
    return GO_DEEPER if type(value) in (dict, list, tuple) else value


def _opened(value: Any) -> tuple[Iterable[Any], Callable[[Any, list[Any]], Any] | None]:
    """Its parts, and how to make another like it from new ones, if that can be done."""
    if isinstance(value, dict) or (isinstance(value, Mapping) and not is_plain_object(value)):
        return value.values(), _dict_like if isinstance(value, dict) else None
    if isinstance(value, (list, tuple, set)):
        return value, _sequence_like
    if is_plain_object(value):
        return vars(value).values(), _object_like if type(value).__new__ is object.__new__ else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # with slots
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)], None
    return (), None


def _dict_like(value: dict[Any, Any], parts: list[Any]) -> Any:
    copy = value.copy()
    copy.update(dict(zip(value, parts, strict=True)))
    return copy


def _sequence_like(value: Any, parts: list[Any]) -> Any:
    return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)


def _object_like(value: Any, parts: list[Any]) -> Any:
    copy = object.__new__(type(value))
    vars(copy).update(zip(vars(value), parts, strict=True))
    return copy
