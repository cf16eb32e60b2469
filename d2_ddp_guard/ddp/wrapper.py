"""Defines `GuardedDDP`, a `DistributedDataParallel` that sets `find_unused_parameters` by itself."""

import inspect
from functools import cache
from typing import Any, SupportsIndex

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import Finding, Settings, errors_in
from d2_ddp_guard.ddp import forward_guard
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.forward_guard import DDPForwardGuard
from d2_ddp_guard.distributed.replicas import check_replicas
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import process
from d2_ddp_guard.runtime.boundary import Boundary, shared
from d2_ddp_guard.runtime.objects import change_class


class GuardedDDP(DistributedDataParallel):
    """Takes the arguments of `DistributedDataParallel`, and has its state-dict keys.

    A step in which parameters get no gradient, on one rank or on all, gives the gradients of stock DDP with
    `find_unused_parameters=True`. A healthy step gives those of stock DDP, bit for bit.

    Args:
        find_unused: "auto" turns the flag on at the first need, "always" from the start; "never" raises
            `GuardError` and names the modules.
    """

    def __init__(self, module: torch.nn.Module, *args: Any, find_unused: str = "auto", **kwargs: Any) -> None:
        # The controller turns the flag on once it has seen that this build of torch can bear it.
        wants_flag = bool(kwargs.pop("find_unused_parameters", False))
        mode = "always" if wants_flag and find_unused == "auto" else find_unused
        boundary = Boundary(has_peers=dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1)
        boundary.call(_refuse_faults, mode, module, *args, **kwargs)
        super().__init__(module, *args, **kwargs)
        boundary.call(DDPForwardGuard, self, mode)
        if boundary.is_off and mode == "always" and not self.find_unused_parameters:
            self.find_unused_parameters = True
            torch_private.rebuild_reducer(self)

    @staticmethod
    def adopt(ddp: DistributedDataParallel) -> "GuardedDDP":
        """Turns a live wrapper into a guarded one, in place. All ranks must call it.

        Every reference to it stays valid, and its weights, buckets and comm hooks stay as they are.
        """
        if not isinstance(ddp, GuardedDDP):
            if not forward_guard.controller_of(ddp):
                DDPForwardGuard(ddp, "auto")
            change_class(ddp, _guarded_subclass(type(ddp)))
            assert isinstance(ddp, GuardedDDP)
        return ddp

    @property
    def controller(self) -> ReducerController:
        return getattr(self, forward_guard.ATTRIBUTE).controller  # type: ignore[no-any-return]

    @property
    def findings(self) -> list[Finding]:
        """The findings so far. Without a `Guard`, a step's findings come with the next forward."""
        return list(self.controller.reporter.findings) if hasattr(self, forward_guard.ATTRIBUTE) else []

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*inputs, **kwargs)
        return forward_guard.around_forward(GuardedDDP._stock_forward, self, *inputs, **kwargs)

    def _stock_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return super().forward(*inputs, **kwargs)

    def register_comm_hook(self, state: object, hook: Any) -> None:
        super().register_comm_hook(state, hook)
        torch_private.remember_comm_hook(self, state, hook)

    def join_hook(self, **kwargs: Any) -> Any:
        return forward_guard.join_hook(inspect.unwrap(DistributedDataParallel.join_hook), self, **kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced = super().__reduce_ex__(protocol)
        stock = vars(type(self)).get("_stock_class")
        # The class that `adopt` made cannot be imported, so the pickle says how to make it again.
        return (_blank_guarded, (stock,), *reduced[2:]) if stock and type(self) in reduced[1][:1] else reduced

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        controller = forward_guard.controller_of(self)
        mode = controller.mode if controller else "always" if self.find_unused_parameters else "auto"
        state["keeper"] = state.pop("_of_copy", [mode])[0]  # stored pickles hold the mode under this key
        state.pop(forward_guard.ATTRIBUTE, None)
        torch_private.forget_comm_hooks(state)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy, such as an EMA model, may be made on one rank only: it gets a controller when it first trains.
        super().__setstate__(state)
        self._of_copy = self.__dict__.pop("keeper"), next(forward_guard.turns)

    def __getattr__(self, name: str) -> Any:
        if name == forward_guard.ATTRIBUTE and "_of_copy" in self.__dict__:
            return shared.call(DDPForwardGuard, self, *self.__dict__.pop("_of_copy"))
        return super().__getattr__(name)


def check_arguments(*args: Any, **kwargs: Any) -> list[Finding]:
    """Returns the faults on which DDP's constructor would crash or hang with these arguments. It is collective."""
    try:
        given = inspect.signature(DistributedDataParallel).bind(*args, **kwargs).arguments
    except TypeError:  # the constructor will raise it
        return []
    if not (
        dist.is_initialized() and isinstance(given["module"], torch.nn.Module)
    ):  # the constructor raises for these too
        return []
    mesh = given.get("device_mesh")
    group = given.get("process_group") if mesh is None else mesh.get_group(mesh_dim=0)
    buffers = given.get("broadcast_buffers", True)
    return errors_in(check_replicas(given["module"], given.get("device_ids"), group, broadcasts_buffers=buffers))


def release_stock_wrappers() -> None:
    """Takes the guard off the wrappers that have kept their class, unless a guard is at work on them."""
    forward_guard.release_wrappers(keeps_its_guard=lambda ddp: isinstance(ddp, GuardedDDP))


def _refuse_faults(mode: str, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Raises for a wrong `mode`, and for the faults on which DDP's constructor would crash or hang."""
    Settings(find_unused=mode)
    if errors := check_arguments(module, *args, **kwargs):
        raise process.guard_error(errors)


@cache
def _guarded_subclass(stock: type) -> type:
    if stock is DistributedDataParallel:
        return GuardedDDP
    return type(stock.__name__, (GuardedDDP, stock), {"_stock_class": stock})


def _blank_guarded(stock: type) -> Any:
    """Returns an empty wrapper for a pickle to fill. Stored pickles name this function, so it must stay here."""
    return object.__new__(_guarded_subclass(stock))
