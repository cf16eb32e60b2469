"""Applies the patches of `patches.py`, knows which are in place, and undoes them.

Whoever needs a patch asks a `Holder` for it. The first holder applies the patch, and the last one to release it undoes
it. The patches that concern other ranks are released by calls and never by garbage collection, so ranks that make the
same calls have the same ones.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce, wraps
from typing import Any

from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.runtime.objects import replaced, set_attribute
from d2_ddp_guard.runtime.patches import Patch

Undo = Callable[[], object]
"""Undoes one change. It returns False if that is unsafe now, and the change then stays for the next holder."""
Wrapper = Callable[..., Any]
"""Is called in place of a function, with that function before the caller's own arguments."""


@dataclass
class _Change:
    undo: Undo
    holders: set["Holder"] = field(default_factory=set)


_changes: dict[tuple[Patch, Hashable], _Change] = {}
_deferred: list["Holder"] = []
"""The holders whose release found the lock taken. The next call that gets the lock releases them."""
_lock = threading.RLock()


class Holder:
    """Keeps patches in place until `release`. Asking for the same one again does nothing.

    Args:
        is_in_use: for a holder that may never be released, as that of a guard which is dropped. Once it returns a
            false value, `release_idle` releases the holder.
    """

    def __init__(self, is_in_use: Callable[[], object] = lambda: True) -> None:
        self.is_in_use = is_in_use

    def apply(self, patch: Patch, change: Callable[[], Undo], part: Hashable = None) -> None:
        """Calls `change` unless it is in place already. `part` tells the changes of one patch apart."""
        with _lock:
            _release_deferred()
            if (patch, part) not in _changes:
                _changes[patch, part] = _Change(change())
            _changes[patch, part].holders.add(self)

    def wrap(self, patch: Patch, wrapper: Wrapper, target: str | None = None) -> None:
        """Monkeypatches `target`, by default the first of the patch's targets that this release of the library has."""
        for owner, name in filter(None, map(resolve, [target] if target else patch.targets)):
            return self.wrap_attribute(patch, owner, name, wrapper)

    def wrap_attribute(self, patch: Patch, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Monkeypatches a function of a module or a class that was found at run time."""
        self.apply(patch, partial(_wrap, owner, name, wrapper), (owner, name))

    def replace(self, patch: Patch, owner: Any, name: str, build: Callable[[Any], Any]) -> None:
        """Monkeypatches an attribute with `build(original)`, for a function that cannot afford a wrapper's call."""
        self.apply(patch, lambda: set_attribute(owner, name, build(getattr(owner, name))), (owner, name))

    def release(self, *, on_this_thread: bool = False) -> None:
        """Undoes every change that has no other holder, the latest first.

        A finalizer may call this while its thread holds any other lock, so it does not wait for the registry's. If
        another thread has that, the release is left for the next call, unless it must happen `on_this_thread`.
        """
        if not any(self in each.holders for each in _changes.copy().values()):
            return
        if not _lock.acquire(blocking=on_this_thread):
            _deferred.append(self)
            return
        try:
            _release_deferred()
            self._undo_changes()
        finally:
            _lock.release()

    def _undo_changes(self) -> None:
        for key, change in reversed(_changes.copy().items()):
            if self in change.holders:
                change.holders.discard(self)
                if not change.holders and change.undo() is not False:
                    _changes.pop(key, None)


def _release_deferred() -> None:
    while _deferred:
        _deferred.pop()._undo_changes()


def release_idle() -> None:
    """Releases the holders of the guards that have ended."""
    for holder in {each for change in _changes.copy().values() for each in change.holders.copy()}:
        if not holder.is_in_use():
            holder.release()


@contextmanager
def during(patch: Patch, *changes: AbstractContextManager[Any]) -> Iterator[None]:
    """Enters `changes`, such as `objects.replaced_items`, and lists them under `patch` until the block ends."""
    with ExitStack() as undo:
        holder = Holder()
        undo.callback(shared.call, holder.release)
        holder.apply(patch, lambda: lambda: None, holder)
        for change in changes:
            undo.enter_context(change)
        yield


def replacing(patch: Patch, owner: Any, **values: Any) -> AbstractContextManager[None]:
    """Gives attributes of a module or a class other values until the block ends."""
    return during(patch, replaced(owner, **values))


def applied() -> list[tuple[Patch, Hashable]]:
    """Returns each change that is in place, as its patch and its part. A monkeypatch's part is its owner and name."""
    return list(_changes.copy())


def resolve(target: str) -> tuple[Any, str] | None:
    """Returns the owner and the name of a `module:attribute`. None if it is missing, or its module is not imported."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")
    owner = reduce(lambda each, part: getattr(each, part, None), owners, sys.modules.get(module))
    return (owner, name) if hasattr(owner, name) else None


def _wrap(owner: Any, name: str, wrapper: Wrapper) -> Undo:
    """Puts a plain function in the original's place, since torch.compile cannot trace a proxy object."""
    original, is_active = getattr(owner, name), True

    @wraps(original)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords) if is_active else original(*arguments, **keywords)

    def undo() -> None:
        nonlocal is_active
        is_active = False  # another library may have wrapped ours, or imported it by name
        restore()

    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    restore = set_attribute(owner, name, staticmethod(stand_in) if is_static else stand_in)
    return undo


def _renew_lock() -> None:
    """Runs in a forked child, since another thread of the parent may have held the lock."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
