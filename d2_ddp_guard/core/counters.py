"""Reads and increments the counters in a c10d store."""

from typing import Any


def count_in(store: Any, key: str, add: int = 0) -> int:
    """Adds to a counter, and returns its value.

    Adding 0 is the cheapest read, but a `file://` store would append it to its file at every poll. `compare_set` is no
    way out: on torch 2.1 it crashes the process when it returns a single character.
    """
    if not add and _is_a_file(store) and hasattr(store, "check"):
        return int(store.get(key)) if store.check([key]) else 0
    return int(store.add(key, add))


def _is_a_file(store: Any) -> bool:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "FileStore"
