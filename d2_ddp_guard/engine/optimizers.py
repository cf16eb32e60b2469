"""Gets between backward and the update of any torch optimizer, and can hold that update back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from d2_ddp_guard.core.weak import WeakRoster, weak
from d2_ddp_guard.pytorch.live import instances_of
from d2_ddp_guard.pytorch.torch_private import has_step_pre_hooks, is_capturing, never_compiled
from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.boundary import Boundary, contained
from d2_ddp_guard.runtime.global_hooks import add_global_hook
from d2_ddp_guard.runtime.objects import wrap_method
from d2_ddp_guard.runtime.registry import Holder
from d2_ddp_guard.step.model import GuardedModel

_hooked: "WeakRoster[Optimizers]" = WeakRoster()
before_each_update: set[Callable[[Optimizer, bool], None]] = set()
"""Each is called before any guard sees the update, for drivers that may have to begin a step for it.

The second argument is true if the update has a closure, so that its forward pass is still to come.
"""


class Optimizers:
    """Shows one session the updates of all optimizers.

    `before_update` is a bound method, which is held weakly. It may be called several times for one update.
    """

    def __init__(self, before_update: Callable[[Optimizer], None], boundary: Boundary, holder: Holder) -> None:
        self._before_update = weak(before_update)
        self._boundary = boundary
        self._holder = holder
        self._known: WeakRoster[Optimizer] = WeakRoster()
        self._has_searched = self.is_hooked = False

    def hook(self) -> None:
        hook_torch(self._holder)
        _hooked.add(self)
        self.is_hooked = True

    def unhook(self) -> None:
        self.is_hooked = False
        _hooked.discard(self)

    def of(self, model: GuardedModel) -> list[Optimizer]:
        """Returns the optimizers of `model`. Before the first update, that takes a search of all objects."""
        if not self._has_searched and not any(map(model.is_updated_by, self._known)):
            self._has_searched = True
            for each in instances_of(Optimizer):
                if "param_groups" in vars(each):
                    self._known.add(each)
        return list(filter(model.is_updated_by, self._known))

    def make_sure_of(self, model: GuardedModel, undo: ExitStack) -> None:
        """Wraps `step` of those that call no hooks. On torch 2.1, `torch.compile` removes those of every optimizer."""

        def step(optimizer: Optimizer, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            given, keywords = _before_any_update(optimizer, (optimizer, *arguments), keywords, only=self)
            return method(*given[1:], **keywords)

        for optimizer in self.of(model):
            if not _calls_hooks(optimizer):
                wrap_method(optimizer, "step", partial(step, optimizer), undo, self._boundary)

    @never_compiled
    @contained
    def intercept(self, optimizer: Optimizer, closure: Any) -> Any:
        """Calls `before_update` now, and again after the update's closure. Returns a new closure for that, or None."""
        if is_capturing():
            return None
        self._known.add(optimizer)
        self._before_update(optimizer)
        if not callable(closure):
            return None

        def judged_closure(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._boundary.call(self._before_update, optimizer)
            return loss

        return judged_closure


def hook_torch(holder: Holder) -> None:
    """Registers the one optimizer hook that serves all guards, until `holder` is released."""
    add_global_hook(holder, patches.BEFORE_UPDATE, register_optimizer_step_pre_hook, _before_any_update)


def _before_any_update(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any], only: Optimizers | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Shows an update to all guards, or `only` to one. Returns the arguments of `step`, with any closure wrapped."""
    closure = given = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
    for callback in () if only else list(before_each_update):
        callback(optimizer, callable(closure))
    for each in [only] if only else _hooked:
        closure = each.intercept(optimizer, closure) or closure
    if closure is given:
        return arguments, keywords
    if "closure" in keywords:
        return arguments, {**keywords, "closure": closure}
    return (arguments[0], closure, *arguments[2:]), keywords


def gradients_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]


def may_mend_gradients(optimizer: Optimizer) -> bool:
    """True unless its `step` is sure to apply the gradients as they are, or has no hook after it to show the result."""
    kind = type(optimizer)
    # Rprop takes only the signs, and L-BFGS may back off in its line search.
    is_plain = kind is getattr(torch.optim, kind.__name__, None) and kind.__name__ not in ("Rprop", "LBFGS")
    return _calls_hooks(optimizer) and (not is_plain or has_step_pre_hooks(optimizer, besides=_before_any_update))


def hold_back(optimizer: Optimizer, undo: ExitStack) -> None:
    """Skips one update, by hiding the optimizer's parameters. Clipping by value would crash on missing gradients."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    for group, parameters in groups:
        group["params"] = []
        for parameter in parameters:
            parameter.grad = None

    def put_back(*_: Any) -> None:
        while groups:
            group, parameters = groups.pop()
            group["params"] = group["params"] or parameters

    undo.enter_context(optimizer.register_step_post_hook(put_back))
    undo.callback(put_back)


def _calls_hooks(optimizer: Optimizer) -> bool:
    method: Any = type(optimizer).step
    while method is not None and "pre_hook" not in getattr(getattr(method, "__code__", None), "co_varnames", ()):
        method = getattr(method, "__wrapped__", None)
    return method is not None
