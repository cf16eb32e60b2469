"""Finds the other DDP wrappers, guarded or not, that reduce on the same process group."""

import gc
import weakref
from functools import cache
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def enrol(ddp: DistributedDataParallel) -> None:
    _wrappers.add(ddp)
    if ddp.process_group.size() > 1:
        _follow_stock_wrappers()


def of(ddp: DistributedDataParallel) -> list[DistributedDataParallel]:
    group = ddp.process_group
    others = [each for each in _wrappers if each is not ddp and vars(each).get("process_group") is group]
    return others if others and group.size() > 1 else []


@cache
def _follow_stock_wrappers() -> None:
    """torch keeps no list of them. The collector knows those that exist, and a hook sees later ones being built."""
    kinds = [DistributedDataParallel]
    for kind in kinds:
        kinds += kind.__subclasses__()
    _wrappers.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: Any, _name: str, _child: Any) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)
