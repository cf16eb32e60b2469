"""Gets between backward and the update of any torch optimizer, and can hold that update back."""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from d2_ddp_guard.core.patching import wrap_method
from d2_ddp_guard.pytorch.torch_private import is_capturing, never_compiled
from d2_ddp_guard.step.model import GuardedModel


class Optimizers:
    """`before_update` is a bound method, which is held weakly. It may be called several times for one update."""

    def __init__(self, before_update: Callable[[Optimizer], None]) -> None:
        self._before_update = weakref.WeakMethod(before_update)
        self._known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_searched = False
        self._unhook: Callable[[], Any] | None = None

    def hook(self) -> None:
        if self._unhook is None and (method := self._before_update()):
            handle = register_optimizer_step_pre_hook(self._intercept)
            self._unhook = weakref.finalize(method.__self__, handle.remove)  # type: ignore[attr-defined]

    def unhook(self) -> None:
        if self._unhook:
            self._unhook()
        self._unhook = None

    def of(self, model: GuardedModel) -> list[Optimizer]:
        """Before the first update, it takes a search of all objects."""
        if not self._has_searched and not any(map(model.is_updated_by, self._known)):
            self._has_searched = True
            found = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
            self._known.update(each for each in found if hasattr(each, "param_groups"))
        return list(filter(model.is_updated_by, self._known))

    def make_sure_of(self, model: GuardedModel, undo: ExitStack) -> None:
        """On torch 2.1, `torch.compile` removes the hooks of every optimizer."""

        def step(optimizer: Optimizer, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            given, keywords = self._intercept(optimizer, (optimizer, *arguments), keywords)
            return method(*given[1:], **keywords)

        for optimizer in self.of(model):
            if not _calls_hooks(optimizer):
                wrap_method(optimizer, "step", lambda *given, own=optimizer, **named: step(own, *given, **named), undo)

    @never_compiled
    def _intercept(self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        before_update = self._before_update()
        if before_update is None or is_capturing():
            return arguments, keywords
        self._known.add(optimizer)
        before_update(optimizer)
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            return arguments, keywords

        def judged_closure(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            before_update(optimizer)
            return loss

        if "closure" in keywords:
            return arguments, {**keywords, "closure": judged_closure}
        return (arguments[0], judged_closure, *arguments[2:]), keywords


def hold_back(optimizer: Optimizer, undo: ExitStack) -> None:
    """It has no parameters for one call of `step`. Clipping by value would crash on missing gradients."""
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
