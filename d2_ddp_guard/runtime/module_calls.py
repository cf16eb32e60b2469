"""Gets around the calls of modules, with their keywords, where a hook cannot. It uses torch's private parts."""

import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from d2_ddp_guard.pytorch.groups import hidden_from_compiler
from d2_ddp_guard.pytorch.torch_private import is_traced
from d2_ddp_guard.runtime.intercepting import intercept

Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets the function to call, its arguments and its keywords."""
Look = Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
"""Comes before a module's hooks are read. If it returns a true value, the call starts again from the top."""

_looks: dict[object, tuple[int, Look]] = {}
"""Each with the thread whose calls it wants."""
_lock = threading.RLock()
_end_interception: Callable[[], None]

# What `module.compile()` sets. A module calls it in place of itself, and leaves it out of its copies and pickles.
_SLOT = "_compiled_call_impl"


class _StandIn:
    def __init__(self, module: torch.nn.Module, handler: Handler) -> None:
        self._module, self._handler, self.earlier = module, handler, vars(module).get(_SLOT)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # torch passes no module, and the caller may be a clone that was made from the `__dict__` which holds this.
        caller = sys._getframe(1).f_locals.get("self")
        return self._call_for(caller if isinstance(caller, torch.nn.Module) else self._module, *arguments, **keywords)

    def _call_for(self, caller: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        stock = self.earlier or caller._call_impl
        if isinstance(stock, _StandIn):
            stock = partial(stock._call_for, caller)
        if is_traced() or caller is not self._module:
            return stock(*arguments, **keywords)
        return self._handler(stock, arguments, keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # DistributedDataParallel does pickle it


def stand_in_for(module: torch.nn.Module, handler: Handler) -> Callable[[], None]:
    """Until the function that it returns is called."""
    _keep_the_callers_frame()
    vars(module)[_SLOT] = ours = _StandIn(module, handler)

    def end() -> None:
        if vars(module).get(_SLOT) is ours:
            vars(module)[_SLOT] = ours.earlier

    return end


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """After `module.compile()`, its hooks would be traced with it."""
    return _without_ours(vars(module).get(_SLOT)) is not None


def watch_all_calls(look: Look) -> Callable[[], None]:
    """Shows `look` this thread's calls, until the returned function is called. While nothing looks, torch is stock."""
    global _end_interception
    token, entry = object(), (threading.get_ident(), look)
    with _lock:
        _looks[token] = entry
        if len(_looks) == 1:
            _end_interception = intercept(torch.nn.Module, "_call_impl", _call_in_sight)

    def end() -> None:
        with _lock:
            if _looks.pop(token, None) and not _looks:
                _end_interception()

    return end


def _call_in_sight(stock: Callable[..., Any], module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    if not is_traced() and any(look(module, arguments, keywords) for look in _looks_of_this_thread()):
        return module(*arguments, **keywords)
    return stock(module, *arguments, **keywords)


def _looks_of_this_thread() -> list[Look]:
    return [look for thread, look in _looks.copy().values() if thread == threading.get_ident()]


def _without_ours(call: Any) -> Any:
    return _without_ours(call.earlier) if isinstance(call, _StandIn) else call


@cache
def _keep_the_callers_frame() -> None:
    """The compiler cannot follow a look at the calling frame. This imports it, so it waits for the first use."""
    hidden_from_compiler(_StandIn.__call__)
