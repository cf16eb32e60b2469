"""Guards the forward of a DDP wrapper, be it a `GuardedDDP` or a stock one that must keep its class."""

import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.distributed.algorithms.join import JoinHook
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.ddp import graph
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.joining import GuardedJoinHook
from d2_ddp_guard.ddp.rules.parameters import unsupported
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.live import instances_of
from d2_ddp_guard.runtime import patches, registry
from d2_ddp_guard.runtime.boundary import Boundary, shared
from d2_ddp_guard.runtime.global_hooks import add_global_hook

ATTRIBUTE = "_d2_forward_guard"
turns = itertools.count()
"""Numbers the wrappers. Ranks make theirs in the same order, though one may make more of them."""

_wrappers: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()
_patches = registry.Holder()


class DDPForwardGuard:
    """Stands around the forward of one wrapper, and tells its `ReducerController` of each call.

    It has a boundary of its own. Once that is off, the wrapper behaves as a stock one does.
    """

    def __init__(self, ddp: DistributedDataParallel, mode: str, turn_of_copy: int | None = None) -> None:
        """Is collective, except for a copy, which one rank may hold alone."""
        check_support(ddp)
        self._boundary = Boundary(has_peers=ddp.process_group.size() > 1)
        self._turn = next(turns) if turn_of_copy is None else turn_of_copy
        self._put_back: tuple[bool, Any] | None = None
        """Holds the wrapper's flag and its reducer during a forward."""
        self._ddp = weakref.ref(ddp)
        self._can_reduce_late = torch_private.can_reduce_late(ddp)
        self.controller = ReducerController(ddp, mode, self._boundary, is_copy=turn_of_copy is not None)
        _wrappers.add(ddp)
        if ddp.process_group.size() > 1:
            _follow_stock_wrappers()
        for owner, name in own_step_methods(type(ddp)):
            _patches.wrap_attribute(patches.DDP_METHODS, owner, name, around_forward)
        vars(ddp)[ATTRIBUTE] = self

    def join_hook(self, stock: JoinHook, ddp: Any) -> JoinHook:
        return GuardedJoinHook(stock, ddp, self.controller, self._boundary)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # the copy of a stock wrapper is a stock wrapper

    def _open(self, ddp: Any) -> bool:
        """Prepares the wrapper for a forward. Returns False for a call from inside its own forward."""
        if self._put_back:
            return False
        self.controller.before_forward()
        reducer, self.controller.watch.turn = ddp.reducer, self._turn
        if self._can_reduce_late and _neighbours_of(ddp):
            self.controller.watch.arm_in_backward(self._has_company)
            ddp.reducer = torch_private.UnarmedReducer(reducer)
        # With the attribute set, stock searches from the outputs that it can find, and ties them together.
        # The controller gives the reducer the exact set instead, when backward starts from the real loss.
        self._put_back = ddp.find_unused_parameters, reducer
        vars(ddp)["find_unused_parameters"] = False  # a module's `__setattr__` takes 10 µs
        return True

    @torch_private.never_compiled
    def before_forward(self, ddp: Any) -> bool:
        """Returns True if this forward is guarded, and must be followed by `after_forward`."""
        is_guarded = self._boundary.call(self._open, ddp)
        if self._boundary.is_off:
            self._boundary.hook(self.controller.watch.close)()
        return bool(is_guarded)

    @torch_private.never_compiled
    def after_forward(self, ddp: Any, output: Any, *, has_returned: bool) -> None:
        """Restores the wrapper, and gets ready for a backward pass from `output`."""
        assert self._put_back
        (flag, reducer), self._put_back = self._put_back, None
        vars(ddp).update(find_unused_parameters=flag, reducer=reducer)
        if has_returned:
            self._boundary.call(self.controller.after_forward, output, syncing=ddp.require_backward_grad_sync)
            if self._boundary.is_off and ddp.require_backward_grad_sync:
                self._boundary.hook(self.controller.watch.close)()
                torch_private.arm_like_stock(ddp, output)

    def _has_company(self) -> bool:
        """True if another wrapper reduces on our group in the backward pass that is running."""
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
    """Returns the wrapper of `module`, for a trainer that hides it. Of several, it prefers one not yet guarded."""
    _follow_stock_wrappers()
    found = [each for each in _wrappers if "reducer" in vars(each) and any(module is one for one in each.modules())]
    return next((each for each in found if not controller_of(each)), next(iter(found), None))


def guard_in_place(ddp: DistributedDataParallel) -> ReducerController:
    """Guards a wrapper and leaves its class as it is, which is collective.

    Scripts that know nothing of the guard ask `type(model) is DistributedDataParallel`.
    """
    methods = {"forward": around_forward, "join_hook": join_hook, "register_comm_hook": register_comm_hook}
    for name, wrapper in methods.items():
        _patches.wrap_attribute(patches.DDP_METHODS, DistributedDataParallel, name, wrapper)
    return controller_of(ddp) or DDPForwardGuard(ddp, "auto").controller


def release_wrappers(keeps_its_guard: Callable[[DistributedDataParallel], bool]) -> None:
    """Makes stock wrappers again of those that no running guard uses, and undoes the patches if none is left."""
    for ddp in list(_wrappers):
        if (controller := controller_of(ddp)) and not (controller.has_open_job or keeps_its_guard(ddp)):
            controller.watch.close()
            del vars(ddp)[ATTRIBUTE]
    if not any(map(controller_of, list(_wrappers))):
        _patches.release()


def around_forward(stock: Callable[..., Any], ddp: Any, /, *inputs: Any, **keywords: Any) -> Any:
    """Runs a wrapper's forward under its forward guard, if it has one and the forward records a graph."""
    forward_guard = getattr(ddp, ATTRIBUTE, None) if torch.is_grad_enabled() else None
    if not (forward_guard and forward_guard.before_forward(ddp)):
        return stock(ddp, *inputs, **keywords)
    output, has_returned = None, False
    try:
        output, has_returned = stock(ddp, *inputs, **keywords), True
    finally:
        forward_guard.after_forward(ddp, output, has_returned=has_returned)
    return output


@shared.wrapper
def join_hook(stock: Callable[..., Any], ddp: Any, **keywords: Any) -> Any:
    forward_guard, hook = getattr(ddp, ATTRIBUTE, None), stock(ddp, **keywords)
    return forward_guard.join_hook(hook, ddp) if forward_guard else hook


@shared.wrapper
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
    """Returns a subclass's methods that run the model and arm the reducer without `forward`, as mmcv 1's do."""
    return [
        (owner, name)
        for owner in kind.__mro__[: kind.__mro__.index(DistributedDataParallel)]
        for name, method in vars(owner).items()
        if inspect.isfunction(method)
        and {"module", "prepare_for_backward"} <= {*inspect.unwrap(method).__code__.co_names}
    ]


def _neighbours_of(ddp: DistributedDataParallel) -> list[DistributedDataParallel]:
    """Returns the other DDP wrappers, guarded or not, that reduce on the same process group."""
    if len(_wrappers) < 2:
        return []
    group = ddp.process_group
    others = [each for each in _wrappers if each is not ddp and vars(each).get("process_group") is group]
    return others if others and group.size() > 1 else []


def _follow_stock_wrappers() -> None:
    """Collects all wrappers in `_wrappers`. The collector knows those that exist, and a hook sees later ones."""
    if not any(patch is patches.NEW_WRAPPERS for patch, _ in registry.applied()):
        _wrappers.update(instances_of(DistributedDataParallel))
    add_global_hook(_patches, patches.NEW_WRAPPERS, register_module_module_registration_hook, _on_submodule)


def _on_submodule(parent: Any, _name: str, _child: Any) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)
