"""A set of weak references that any thread may change or read at any time."""

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WeakRoster(Generic[T]):
    """Holds objects weakly, by identity, in the order in which they were added.

    A `WeakSet` raises if one thread changes it while another iterates. This iterates over a copy.
    """

    def __init__(self) -> None:
        self._members: dict[int, weakref.ref[T]] = {}

    def add(self, member: T) -> None:
        members, key = self._members, id(member)
        if key not in members:
            members[key] = weakref.ref(member, lambda _: members.pop(key, None))

    def discard(self, member: T) -> None:
        self._members.pop(id(member), None)

    def __contains__(self, member: object) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[T]:
        return iter([member for each in self._members.copy().values() if (member := each()) is not None])
