"""Gathers the facts of a load once it is over, so the guard may be set up before it or after."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from d2_ddp_guard.core import Finding, NotChecked, Vocabulary, first_line, near, not_checked
from d2_ddp_guard.pytorch.checkpoints import read_checkpoint
from d2_ddp_guard.step.rules.loading import CheckpointLoad, Stamp, check_stored_setting

_VALUES_SAMPLED = 16


def read(path: str) -> Mapping[str, Any]:
    """Raises NotChecked: a trainer's own reader may know more formats."""
    try:
        return dict(read_checkpoint(path))
    except Exception as error:
        raise NotChecked(not_checked(f"what was loaded from {near(path)}", first_line(error))) from None


def compare(
    file: Mapping[str, Any], stored: Mapping[str, Any], model: torch.nn.Module, *, by_suffix: bool = False
) -> CheckpointLoad:
    """Compares `model` with `stored`, the entry of `file` that a trainer loads. A script may have loaded any other.

    With `by_suffix`, the trainer gives a tensor to the one whose name ends in its name.
    """
    stored = {str(name).removeprefix("module."): each for name, each in stored.items()}
    elsewhere = _leaves(file, {id(each) for each in _floats(stored).values()})
    return compare_as_named(stored, model, by_suffix=by_suffix, elsewhere=elsewhere)


def compare_as_named(
    stored: Mapping[str, Any], model: torch.nn.Module, *, by_suffix: bool = False, elsewhere: Iterable[Any] = ()
) -> CheckpointLoad:
    built = _floats({**dict(model.named_parameters()), **dict(model.named_buffers())})
    precisions = {each.dtype for each in built.values()}
    others = _stamps(_floats({str(at): each for at, each in enumerate(elsewhere)}), precisions)
    return CheckpointLoad(
        _stamps(_floats(stored), precisions), _stamps(built, ()), by_suffix=by_suffix, elsewhere=others.values()
    )


def _leaves(file: Any, seen: set[int]) -> Iterator[Any]:
    """Yields each value at any depth of a checkpoint once, except those whose ids are in `seen`."""
    waiting = [file]
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen.add(id(value))
            if isinstance(value, (Mapping, list, tuple)):
                waiting += value.values() if isinstance(value, Mapping) else value
            else:
                yield value


def has_trained(model: torch.nn.Module) -> bool:
    """In this process, so that it no longer holds what was loaded."""
    return any(each.grad is not None for each in model.parameters())


def check_optimizer(
    optimizer: Any, asked: Mapping[str, tuple[str, Any]], base_rates: Any, terms: Vocabulary
) -> Iterator[Finding]:
    """`asked` has a config key and its value for some of the optimizer's options. Loading a state leaves `defaults`
    alone, so they show whether the optimizer was built from that key."""
    if any("max_lr" in group or "max_momentum" in group for group in getattr(optimizer, "param_groups", ())):
        return  # a cyclic schedule sets both from arguments of its own
    for option, (key, value) in asked.items():
        if isinstance(value, Real) and getattr(optimizer, "defaults", {}).get(option) == value:
            held = [group.get("initial_lr" if option == "lr" else option) for group in optimizer.param_groups]
            held = base_rates if option == "lr" and base_rates else held
            held = [float(each) for each in held if isinstance(each, Real)]
            yield from check_stored_setting(key, float(value), held, terms)


def _floats(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_usable(each: Any) -> bool:
        if isinstance(each, np.ndarray):
            return each.dtype.kind == "f" and each.size > 0
        is_plain = type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout is torch.strided
        return is_plain and each.is_floating_point() and not each.is_meta and each.numel() > 0

    return {name: each for name, each in values.items() if is_usable(each)}


@torch.no_grad()
def _stamps(tensors: Mapping[str, Any], precisions: Collection[torch.dtype]) -> dict[str, Stamp]:
    stamps = {}
    for name, each in tensors.items():
        flat = each.reshape(-1)
        some = flat[:: (len(flat) // _VALUES_SAMPLED) | 1][: 2 * _VALUES_SAMPLED]
        some = torch.tensor(some.tolist(), dtype=torch.float64, device="cpu").nan_to_num()
        values = frozenset(tuple(some.to(kind).tolist()) for kind in precisions or [some.dtype])
        stamps[name] = Stamp(tuple(each.shape), values, bool((some == some[0]).all()))
    return stamps
