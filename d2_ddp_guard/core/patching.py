"""Wraps a method of one object, for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

_ABSENT = object()


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """On the instance, until `undo` closes. `wrapper` gets the original first."""
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    if own is _ABSENT:
        undo.callback(vars(owner).pop, name, None)
    else:
        undo.callback(setattr, owner, name, own)
