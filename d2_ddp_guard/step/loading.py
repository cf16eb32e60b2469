"""Compares a checkpoint with a model and optimizer after loading, so the guard may be set up before or after it."""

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
    """Returns the contents of the checkpoint at `path`.

    Raises NotChecked if it cannot be read, since the trainer's own reader may support more formats.
    """
    try:
        return dict(read_checkpoint(path))
    except Exception as error:
        raise NotChecked(not_checked(f"what was loaded from {near(path)}", first_line(error))) from None


def compare(
    file: Mapping[str, Any], stored: Mapping[str, Any], model: torch.nn.Module, *, by_suffix: bool = False
) -> CheckpointLoad:
    """Compares `model` with `stored`, which is the entry of the checkpoint `file` that a trainer loads.

    The file's other tensors are searched too, since a script may have loaded another entry. With `by_suffix`, a stored
    tensor matches the model's tensor whose name ends in the stored name.
    """
    stored = {str(name).removeprefix("module."): each for name, each in stored.items()}
    elsewhere = _leaves(file, {id(each) for each in _floats(stored).values()})
    return compare_as_named(stored, model, by_suffix=by_suffix, elsewhere=elsewhere)


def compare_as_named(
    stored: Mapping[str, Any], model: torch.nn.Module, *, by_suffix: bool = False, elsewhere: Iterable[Any] = ()
) -> CheckpointLoad:
    """Compares `model` with `stored`, taking its keys as they are. `elsewhere` has the checkpoint's other values."""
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
    """True if `model` has gradients, and so has trained in this process and no longer holds what was loaded."""
    return any(each.grad is not None for each in model.parameters())


def check_optimizer(
    optimizer: Any, asked: Mapping[str, tuple[str, Any]], base_rates: Any, terms: Vocabulary
) -> Iterator[Finding]:
    """Yields a finding for each optimizer option whose configured value was overridden by a resumed checkpoint.

    `asked` maps options such as "lr" to their config key and value. `load_state_dict` leaves the optimizer's `defaults`
    unchanged, so those show whether it was built from that key.
    """
    if any("max_lr" in group or "max_momentum" in group for group in getattr(optimizer, "param_groups", ())):
        return  # a cyclic schedule sets both from arguments of its own
    for option, (key, value) in asked.items():
        if isinstance(value, Real) and getattr(optimizer, "defaults", {}).get(option) == value:
            held = [group.get("initial_lr" if option == "lr" else option) for group in optimizer.param_groups]
            held = base_rates if option == "lr" and base_rates else held
            held = [float(each) for each in held if isinstance(each, Real)]
            yield from check_stored_setting(key, float(value), held, terms)


def _floats(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `values` that are non-empty, dense floating-point tensors or arrays."""

    def is_usable(each: Any) -> bool:
        if isinstance(each, np.ndarray):
            return each.dtype.kind == "f" and each.size > 0
        is_plain = type(each) in (torch.Tensor, torch.nn.Parameter) and each.layout is torch.strided
        return is_plain and each.is_floating_point() and not each.is_meta and each.numel() > 0

    return {name: each for name, each in values.items() if is_usable(each)}


@torch.no_grad()
def _stamps(tensors: Mapping[str, Any], precisions: Collection[torch.dtype]) -> dict[str, Stamp]:
    """Returns a fingerprint of each tensor, with its sampled values rounded to each of `precisions`, if given."""
    stamps = {}
    for name, each in tensors.items():
        flat = each.reshape(-1)
        some = flat[:: (len(flat) // _VALUES_SAMPLED) | 1][: 2 * _VALUES_SAMPLED]
        some = torch.tensor(some.tolist(), dtype=torch.float64, device="cpu").nan_to_num()
        values = frozenset(tuple(some.to(kind).tolist()) for kind in precisions or [some.dtype])
        stamps[name] = Stamp(tuple(each.shape), values, bool((some == some[0]).all()))
    return stamps
