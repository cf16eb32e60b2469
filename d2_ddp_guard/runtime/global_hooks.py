"""Registers torch's global hooks, such as the one before every optimizer's update, as patches."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from d2_ddp_guard.pytorch.torch_private import never_compiled
from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.runtime.patches import Patch
from d2_ddp_guard.runtime.registry import Holder, Undo, during


def add_global_hook(holder: Holder, patch: Patch, register: Callable[[Any], Any], hook: Callable[..., Any]) -> None:
    """Registers `hook`, inside the shared boundary, until `holder` is released.

    It stays even then while another thread that has run it is alive. torch iterates over its table of hooks without a
    copy, so a removal would crash a thread that is inside an update.
    """
    holder.apply(patch, partial(_register, register, hook))


@contextmanager
def global_hook_during(patch: Patch, register: Callable[[Any], Any], hook: Callable[..., Any]) -> Iterator[None]:
    """Registers `hook` within a block. It is outside any boundary, so that it can end a call by raising."""
    with during(patch, register(hook)):
        yield


def _register(register: Callable[[Any], Any], hook: Callable[..., Any]) -> Undo:
    callers: set[int] = set()

    @wraps(hook)
    def noting_the_thread(*arguments: Any) -> Any:
        callers.add(threading.get_ident())
        return hook(*arguments)

    def undo() -> bool:
        if any(each.ident in callers for each in threading.enumerate() if each is not threading.current_thread()):
            return False
        handle.remove()
        return True

    handle = register(never_compiled(shared.entry(noting_the_thread)))
    return undo
