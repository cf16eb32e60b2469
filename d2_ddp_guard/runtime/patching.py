"""Wraps a method of one object, for a while."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """On the instance, until `undo` closes. `wrapper` gets the original first."""
    undo.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))
