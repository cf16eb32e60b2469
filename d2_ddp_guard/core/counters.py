"""Reads and raises the counters in a c10d store."""

from typing import Any


def count_in(store: Any, key: str, add: int = 0) -> int:
    """Adds to a counter, and returns its value.

    Adding 0 would be a write, which a `file://` store appends to its file at every poll. So that is a read here.
    """
    return int(store.add(key, add) if add else store.compare_set(key, "", "0"))
