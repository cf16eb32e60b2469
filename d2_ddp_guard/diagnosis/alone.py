"""Lets one rank run its model with no other: SyncBN and the like would wait for ranks that never come."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

_NEED_PEERS = ("allgather", "allreduce", "alltoall", "gather", "recv", "reduce", "scatter", "send")


class _Done:
    def wait(self, *_: Any) -> bool:
        return True


def _nothing_to_do(*_: Any, **__: Any) -> _Done:
    return _Done()


def _gather_from_self(_: Any, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], *__: Any) -> _Done:
    for copies, mine in zip(outputs, inputs, strict=True):
        for copy in copies:
            copy.detach().copy_(mine.detach())
    return _Done()


def _refuse(*_: Any, **__: Any) -> None:
    raise RuntimeError("the model needs the other ranks")


@contextmanager
def alone() -> Iterator[None]:
    """Every process group has one member, which keeps its rank. The guard's own line is not such a group."""
    methods: dict[str, Any] = {}
    if dist.is_available() and dist.is_initialized():
        methods = {name: _refuse for name in dir(dist.ProcessGroup) if name.lstrip("_").startswith(_NEED_PEERS)}
        methods |= dict.fromkeys(("allreduce", "reduce", "broadcast", "barrier"), _nothing_to_do)
        methods |= {"allgather": _gather_from_self, "size": lambda _: 1}
    with ExitStack() as undo:
        for name, method in methods.items():
            undo.enter_context(patch.object(dist.ProcessGroup, name, method))
        yield
