"""All that reaches past MMEngine's public interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmengine.runner import BaseLoop

_ABSENT = object()


def built_train_loop(runner: Any) -> Any:
    """None before `Runner.train`. The public property would build the loop, and load the training set for a test."""
    loop = getattr(runner, "_train_loop", None)
    return loop if isinstance(loop, BaseLoop) else None


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """A method, on the instance. `wrapper` gets the original first."""
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if own is _ABSENT:
            vars(owner).pop(name, None)
        else:
            setattr(owner, name, own)
