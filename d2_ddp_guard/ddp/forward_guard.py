"""What guards a DDP wrapper's forward, be it a `GuardedDDP` or a stock one that must keep its class."""

import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.ddp import graph
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.joining import GuardedJoinHook
from d2_ddp_guard.ddp.rules.parameters import unsupported
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.live import instances_of
from d2_ddp_guard.runtime.intercepting import intercept

ATTRIBUTE = "_d2_forward_guard"
turns = itertools.count()
"""Ranks make their wrappers in the same order, though one may make more of them."""

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


class DDPForwardGuard:
    def __init__(self, ddp: DistributedDataParallel, mode: str, turn_of_copy: int | None = None) -> None:
        """Collective, except for a copy, which one rank may hold alone."""
        check_support(ddp)
        self._turn, self._is_open = next(turns) if turn_of_copy is None else turn_of_copy, False
        self._ddp, self._can_reduce_late = weakref.ref(ddp), torch_private.can_reduce_late(ddp)
        self.controller = ReducerController(ddp, mode, is_copy=turn_of_copy is not None)
        vars(ddp)[ATTRIBUTE] = self
        _wrappers.add(ddp)
        if ddp.process_group.size() > 1:
            _follow_stock_wrappers()
        for owner, name in own_step_methods(type(ddp)):
            _stand_in(owner, name, around_forward)

    def around(self, ddp: Any, forward: Callable[..., Any], inputs: Any, keywords: Any) -> Any:
        if self._is_open or not torch.is_grad_enabled():
            return forward(ddp, *inputs, **keywords)
        kept = self._open(ddp)
        try:
            output = forward(ddp, *inputs, **keywords)
        finally:
            self._close(ddp, *kept)
        self._after_forward(ddp, output)
        return output

    def join_hook(self, stock: Callable[..., Any], ddp: Any, **keywords: Any) -> Any:
        return GuardedJoinHook(stock(ddp, **keywords), ddp, self.controller)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the copy of a stock wrapper is a stock wrapper

    @torch_private.never_compiled
    def _open(self, ddp: Any) -> tuple[bool, Any]:
        """Returns what to put back afterwards."""
        self.controller.before_forward()
        reducer, self.controller.watch.turn, self._is_open = ddp.reducer, self._turn, True
        if self._can_reduce_late and _neighbours_of(ddp):
            self.controller.watch.arm_in_backward(self._has_company)
            ddp.reducer = torch_private.UnarmedReducer(reducer)
        # With the attribute set, stock searches from the outputs that it can find, and ties them together.
        # The controller gives the reducer the exact set instead, when backward starts from the real loss.
        flag, ddp.find_unused_parameters = ddp.find_unused_parameters, False
        return flag, reducer

    @torch_private.never_compiled
    def _close(self, ddp: Any, flag: bool, reducer: Any) -> None:
        ddp.find_unused_parameters, ddp.reducer, self._is_open = flag, reducer, False

    @torch_private.never_compiled
    def _after_forward(self, ddp: Any, output: Any) -> None:
        self.controller.after_forward(output, syncing=ddp.require_backward_grad_sync)

    def _has_company(self) -> bool:
        """During backward: whether another wrapper reduces on our group in this pass."""
        return (ddp := self._ddp()) is not None and any(map(self._takes_part, _neighbours_of(ddp)))

    def _takes_part(self, other: DistributedDataParallel) -> bool:
        if controller := controller_of(other):
            return bool(controller.watch.takes_part())
        if not vars(other).get("require_forward_param_sync"):  # its last forward did not arm it
            return False
        # An earlier wrapper of the same module may linger on some ranks, until their collectors run.
        shared = set(self.controller.usage.parameters.values())
        own = (each for each in other.parameters() if each.requires_grad and each not in shared)
        return torch_private.reaches_any(map(graph.accumulator_of, own))


def controller_of(ddp: Any) -> ReducerController | None:
    forward_guard = getattr(ddp, "__dict__", {}).get(ATTRIBUTE)
    return forward_guard.controller if forward_guard else None


def wrapper_around(module: torch.nn.Module) -> DistributedDataParallel | None:
    """For a trainer that shows only the module. Of several, one that has not trained under a guard yet."""
    _follow_stock_wrappers()
    found = [each for each in _wrappers if "reducer" in vars(each) and any(module is one for one in each.modules())]
    return next((each for each in found if not controller_of(each)), next(iter(found), None))


def guard_in_place(ddp: DistributedDataParallel) -> ReducerController:
    """Collective. Scripts that know nothing of the guard ask `type(model) is DistributedDataParallel`."""
    _stand_in(DistributedDataParallel, "forward", around_forward)
    _stand_in(DistributedDataParallel, "join_hook", join_hook)
    _stand_in(DistributedDataParallel, "register_comm_hook", register_comm_hook)
    return controller_of(ddp) or DDPForwardGuard(ddp, "auto").controller


def around_forward(stock: Callable[..., Any], ddp: Any, /, *inputs: Any, **keywords: Any) -> Any:
    forward_guard = getattr(ddp, ATTRIBUTE, None)
    return forward_guard.around(ddp, stock, inputs, keywords) if forward_guard else stock(ddp, *inputs, **keywords)


def join_hook(stock: Callable[..., Any], ddp: Any, **keywords: Any) -> Any:
    forward_guard = getattr(ddp, ATTRIBUTE, None)
    return forward_guard.join_hook(stock, ddp, **keywords) if forward_guard else stock(ddp, **keywords)


def register_comm_hook(stock: Callable[..., Any], ddp: Any, state: object, hook: Any) -> None:
    stock(ddp, state, hook)
    if controller_of(ddp):
        torch_private.remember_comm_hook(ddp, state, hook)


def check_support(ddp: DistributedDataParallel) -> None:
    if not torch_private.can_watch_backward():
        raise GuardError([unsupported(f"torch {torch.__version__}", "use torch 2.1 or newer")])
    if torch_private.bypasses_reducer(ddp):
        what = "delay_all_reduce_named_params or the Python reducer"
        raise GuardError([unsupported(what, "use DDP's default reducer")])


@cache
def own_step_methods(kind: type) -> list[tuple[type, str]]:
    """Those of a subclass that run the model and arm the reducer with no call of `forward`, as mmcv 1's do."""
    return [
        (owner, name)
        for owner in kind.__mro__[: kind.__mro__.index(DistributedDataParallel)]
        for name, method in vars(owner).items()
        if inspect.isfunction(method)
        and {"module", "prepare_for_backward"} <= {*inspect.unwrap(method).__code__.co_names}
    ]


_stand_in = cache(intercept)


def _neighbours_of(ddp: DistributedDataParallel) -> list[DistributedDataParallel]:
    """The other DDP wrappers, guarded or not, that reduce on the same process group."""
    if len(_wrappers) < 2:
        return []
    group = ddp.process_group
    others = [each for each in _wrappers if each is not ddp and vars(each).get("process_group") is group]
    return others if others and group.size() > 1 else []


@cache
def _follow_stock_wrappers() -> None:
    """torch keeps no list of them. The collector knows those that exist, and a hook sees later ones being built."""
    _wrappers.update(instances_of(DistributedDataParallel))
    register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: Any, _name: str, _child: Any) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)
