"""The private parts of process groups and of a `DataLoader`'s iterator, through which a wait is understood."""

from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

Work: Any = getattr(getattr(torch._C, "_distributed_c10d", None), "Work", None)
BUFFER_BROADCAST = "_broadcast_coalesced"
"""The function in `torch.distributed` that DDP calls for it."""
_KNOWN_BACKENDS = ("gloo", "nccl")


class Backend(NamedTuple):
    name: str
    """The same on all ranks."""
    is_nccl: bool
    devices: list[str]
    count: Any
    """Returns how many operations it has begun, for Python or for native code."""


def hidden_from_compiler(function: Any) -> Any:
    """Unlike `torch.compiler.disable`, it adds no wrapper, and so does not hide what `function` calls."""
    from torch._dynamo import decorators

    return getattr(decorators, "skip", torch.compiler.disable)(function)


def all_groups() -> list[Any]:
    return [group for group in list(dist.distributed_c10d._world.pg_map) if isinstance(group, dist.ProcessGroup)]


def backends_of(group: Any) -> list[Backend]:
    """Those of gloo and NCCL, which count. A group may have one for each kind of device."""
    found: dict[str, Backend] = {}
    for device in ("cpu", "cuda"):
        with suppress(RuntimeError, AttributeError, KeyError):
            backend = group._get_backend(torch.device(device))
            kind, count = backend.name(), backend._get_sequence_number_for_group
            if kind in _KNOWN_BACKENDS and count() >= 0:
                name = f"{dist.distributed_c10d._world.pg_names[group]}/{kind}"
                found.setdefault(kind, Backend(name, kind == "nccl", [], count)).devices.append(device)
    return list(found.values())


def unknown_backends(group: Any) -> list[str]:
    """Returns the names of the group's backends that `backends_of` leaves out."""
    names = set()
    for device in ("cpu", "cuda"):
        with suppress(RuntimeError, AttributeError):
            names.add(group._get_backend(torch.device(device)).name())
    return sorted(names.difference(_KNOWN_BACKENDS))


def group_being_made(frame: FrameType) -> tuple[str, list[int]] | None:
    """Returns the name and the members of the gloo group that `frame` connects. That waits for all of them."""
    if (
        frame.f_code.co_name == "_create_gloo_process_group" and frame.f_back
    ):  # newer torch connects one call further in
        frame = frame.f_back
    if frame.f_code.co_name != "_new_process_group_helper" or "group_name" not in frame.f_code.co_varnames:
        return None
    known = frame.f_locals
    members = known["global_ranks_in_group"] or range(known["group_size"])
    return f"{known['group_name']}/gloo", list(members)


def is_evaluating(frame: FrameType | None) -> bool:
    """During DDP's broadcast of buffers: whether its module is in `eval()` mode."""
    while frame and frame.f_code.co_name != "_sync_buffers":
        frame = frame.f_back
    return frame is not None and not frame.f_locals["self"].module.training


def awaited_worker(frames: Iterable[FrameType]) -> tuple[int, int] | None:
    """The number and the pid of the loader worker whose batch is next, if one of `frames` waits for it."""
    for frame in frames:
        if frame.f_code.co_name == "_next_data" and frame.f_code.co_filename.endswith("/data/dataloader.py"):
            with suppress(AttributeError, LookupError, TypeError):  # it has no workers, or has just got the batch
                iterator = frame.f_locals["self"]
                number = iterator._task_info[iterator._rcvd_idx][0]
                return number, iterator._workers[number].pid
    return None
