"""`DistributedDataParallel` that sets `find_unused_parameters` by itself."""

import inspect
from functools import cache
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.ddp.rules.parameters import unsupported
from d2_ddp_guard.dist.replicas import check_replicas
from d2_ddp_guard.pytorch import torch_private


class GuardedDDP(DistributedDataParallel):
    """Takes the arguments of `DistributedDataParallel`, and has its state-dict keys.

    A step in which parameters get no gradient, on one rank or on all, gives the gradients of stock DDP with
    `find_unused_parameters=True`. A healthy step gives those of stock DDP, bit for bit.

    Args:
        find_unused: "auto" turns the flag on at the first need, "always" from the start; "never" raises
            `GuardError` and names the modules.
    """

    keeper: ReducerController

    def __init__(self, module: torch.nn.Module, *args: Any, find_unused: str = "auto", **kwargs: Any) -> None:
        mode = Settings(find_unused=find_unused).find_unused
        # The keeper turns the flag on once it has seen that this build of torch can bear it.
        if kwargs.pop("find_unused_parameters", False) and mode == "auto":
            mode = "always"
        given = inspect.signature(DistributedDataParallel).bind(module, *args, **kwargs).arguments
        mesh = given.get("device_mesh")
        group = given.get("process_group") if mesh is None else mesh.get_group(mesh_dim=0)
        # Before the stock constructor, which would crash or hang on these faults.
        if errors := check_replicas(module, given.get("device_ids"), group):
            terminal.install_excepthook()
            raise GuardError(errors)
        super().__init__(module, *args, **kwargs)
        self._start_keeping(mode)

    @staticmethod
    def adopt(ddp: DistributedDataParallel) -> "GuardedDDP":
        """Collective. Turn a live wrapper into a guarded one, in place: every reference to it stays good,
        and its weights, buckets and comm hooks stay as they are."""
        if not isinstance(ddp, GuardedDDP):
            GuardedDDP._check_support(ddp)
            ddp.__class__ = _guarded_subclass(type(ddp))
            assert isinstance(ddp, GuardedDDP)
            ddp._start_keeping("auto")
        return ddp

    @property
    def findings(self) -> list[Finding]:
        """What has been reported. Without a `Guard`, a step's findings come with the next forward."""
        return list(self.keeper.reporter.findings)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*inputs, **kwargs)
        flag = self._before_forward()
        try:
            output = super().forward(*inputs, **kwargs)
        finally:
            self.find_unused_parameters = flag
        self._after_forward(output)
        return output

    def register_comm_hook(self, state: object, hook: Any) -> None:
        super().register_comm_hook(state, hook)
        torch_private.remember_comm_hook(self, state, hook)

    def join_hook(self, **kwargs: Any) -> Any:
        fix = "give every rank the same number of batches, as DistributedSampler does"
        raise GuardError([unsupported("join(), which trains on uneven inputs", fix)])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "keeper": self.keeper.mode}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy, such as an EMA model, may be made on one rank only: it gets a keeper when it first trains.
        super().__setstate__(state)
        self._mode_of_copy = self.__dict__.pop("keeper")

    def __getattr__(self, name: str) -> Any:
        if name == "keeper" and "_mode_of_copy" in self.__dict__:
            self._start_keeping(self.__dict__.pop("_mode_of_copy"))
            return self.keeper
        return super().__getattr__(name)

    def _start_keeping(self, mode: str) -> None:
        self._check_support()
        self.keeper = ReducerController(self, mode)

    def _check_support(self: DistributedDataParallel) -> None:
        if not torch_private.can_watch_backward():
            raise GuardError([unsupported(f"torch {torch.__version__}", f"use {torch_private.NEEDS_TORCH}")])
        if torch_private.bypasses_reducer(self):
            what = "delay_all_reduce_named_params or the Python reducer"
            raise GuardError([unsupported(what, "use DDP's default reducer")])

    @torch_private.never_compiled
    def _before_forward(self) -> bool:
        self.keeper.before_forward()
        # With the attribute set, stock searches from the outputs that it can find, and ties them together.
        # The keeper gives the reducer the exact set instead, when backward starts from the real loss.
        flag, self.find_unused_parameters = self.find_unused_parameters, False
        return flag

    @torch_private.never_compiled
    def _after_forward(self, output: Any) -> None:
        self.keeper.after_forward(output, syncing=self.require_backward_grad_sync)


@cache
def _guarded_subclass(stock: type) -> type:
    return GuardedDDP if stock is DistributedDataParallel else type(stock.__name__, (GuardedDDP, stock), {})
