"""Weak references to callbacks and to sets of objects, so that the guard keeps no model alive."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def weak(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls a bound method, and does nothing once the method's object is gone."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        alive = owner()
        return None if alive is None else function(alive, *arguments)

    return call


class WeakRoster(Generic[T]):
    """Holds objects weakly, by identity, in the order in which they were added.

    A `WeakSet` raises if one thread changes it while another iterates. This iterates over a copy.
    """

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[T]] = {}

    def add(self, member: T) -> bool:
        """Returns True if `member` is new."""
        members, key = self._members, id(member)
        if is_new := key not in members:
            members[key] = weakref.ref(member, lambda _: members.pop(key, None))
        return is_new

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def __contains__(self, member: object) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[T]:
        return iter([member for each in self._members.copy().values() if (member := each()) is not None])
