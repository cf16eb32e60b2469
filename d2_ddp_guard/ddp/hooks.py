"""Hooks in the autograd graph hold their owners weakly: the collector cannot see a cycle through a node."""

import weakref
from collections.abc import Callable
from typing import Any


def weak(method: Callable[..., Any]) -> Callable[..., Any]:
    """Does nothing once the method's object is gone."""
    owner, function = weakref.ref(method.__self__), method.__func__  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        alive = owner()
        return None if alive is None else function(alive, *arguments)

    return call


def remove_all(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
