"""Puts forward hooks on the user's modules for one step at a time. It uses torch's private tables of hooks."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime.boundary import Boundary

_muted_threads: list[int] = []


class ModuleHook:
    """A forward hook that lasts for one step, and acts only on the thread that takes that step.

    Deep copies and pickles of its module leave it out. It does nothing in a clone that shares the module's hooks, or
    while a compiler traces it. It comes back under the same key in each step, or every step would compile again.
    """

    def __init__(self, module: torch.nn.Module, *, before: bool = False) -> None:
        self.module, self.is_before = module, before
        self._hook: Callable[..., Any] | None = None
        self._tables: tuple[Any, ...] = ()
        """The module's dicts that hold this hook's key. A pre-hook is in a second one, since it takes keywords."""
        handle = module.register_forward_pre_hook(self) if before else module.register_forward_hook(self)
        handle.remove()
        self._key = handle.id

    def install(self, hook: Callable[..., Any], undo: ExitStack, boundary: Boundary) -> None:
        """Has the module call `hook` inside `boundary`, until `undo` closes.

        A pre-hook goes ahead of the module's other pre-hooks, and a post-hook after its other post-hooks.
        """
        self._hook = hook
        self._boundary = boundary
        self._thread = threading.get_ident()
        undo.callback(self._remove)
        module, key = self.module, self._key
        if self.is_before:
            self._tables = hooks, with_keywords = module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
            hooks[key], with_keywords[key] = self, True
            hooks.move_to_end(key, last=False)  # type: ignore[attr-defined]
        else:
            self._tables = (hooks := module._forward_hooks,)
            hooks[key] = self
        # Pickles and deep copies ask a table for its `__reduce_ex__`, and an `OrderedDict` takes attributes.
        for table in self._tables:
            getattr(table, "__dict__", {})["__reduce_ex__"] = partial(_reduce_without_ours, table, hooks)

    def _remove(self) -> None:
        self._hook = None
        tables, self._tables = self._tables, ()
        for table in tables:
            table.pop(self._key, None)
            if ModuleHook not in map(type, tables[0].values()):
                getattr(table, "__dict__", {}).pop("__reduce_ex__", None)

    def __call__(self, caller: torch.nn.Module, *arguments: Any) -> Any:
        if torch_private.is_traced() or caller is not self.module or self._hook is None:
            return None
        return self._boundary.call(self._call_hook, self._hook, arguments)

    def _call_hook(self, hook: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        is_idle = self._thread != threading.get_ident() or self._thread in _muted_threads
        return None if is_idle or torch_private.is_capturing() else hook(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # For a table of hooks that the script has copied by hand.
        # Logging at level 0 takes any arguments and does nothing, and it unpickles where the guard is not installed.
        return partial, (logging.getLogger("d2_ddp_guard").log, logging.NOTSET)


@contextmanager
def muted() -> Iterator[None]:
    """Keeps this thread's hooks idle, while the guard itself runs the model."""
    _muted_threads.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _muted_threads.remove(thread)


def _reduce_without_ours(table: Any, hooks: Any, _protocol: int) -> tuple[Any, ...]:
    """Reduces one of a module's tables to the entries whose keys, in `hooks`, do not belong to a `ModuleHook`."""
    theirs = [(key, value) for key, value in table.items() if type(hooks.get(key)) is not ModuleHook]
    return type(table), (), None, None, iter(theirs)
