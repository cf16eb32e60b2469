"""Stands in for a function of a module or a class, in the whole process."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any


def intercept(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """`wrapper` gets the original first. Returns a function that ends this, and leaves alone what another library
    has put on top since."""
    stored, stock, is_on = inspect.getattr_static(owner, name), getattr(owner, name), [True]

    @wraps(stock)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(stock, *arguments, **keywords) if is_on else stock(*arguments, **keywords)

    def end() -> None:
        is_on.clear()
        if getattr(owner, name) is stand_in:
            setattr(owner, name, stored)

    setattr(owner, name, staticmethod(stand_in) if isinstance(stored, staticmethod) else stand_in)
    return end
