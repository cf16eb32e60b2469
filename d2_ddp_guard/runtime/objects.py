"""Changes single objects for a while: a trainer's method, a table's entries, a wrapper's class."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from d2_ddp_guard.runtime.boundary import Boundary

_ABSENT = object()


def set_attribute(owner: Any, name: str, value: Any) -> Callable[[], None]:
    """Sets an attribute, and returns a function that restores it unless someone else has set it again since."""
    earlier = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name, _ABSENT) is not value:
            return
        if earlier is _ABSENT:  # it was inherited
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)

    return restore


@contextmanager
def replaced(owner: Any, /, **values: Any) -> Iterator[None]:
    """Gives attributes of `owner` other values until the block ends."""
    with ExitStack() as undo:
        for name, value in values.items():
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@contextmanager
def replaced_items(table: MutableMapping[Any, Any], values: Mapping[Any, Any]) -> Iterator[None]:
    """Gives keys of `table` other values until the block ends. Its other keys are left alone."""
    earlier = {key: table[key] for key in values if key in table}
    table.update(values)
    try:
        yield
    finally:
        for key in values.keys() - earlier.keys():
            table.pop(key, None)
        table.update(earlier)


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any], undo: ExitStack, boundary: Boundary) -> None:
    """Wraps a method on one instance until `undo` closes.

    `wrapper` gets the original before the caller's arguments, and runs inside `boundary`.
    """
    undo.callback(set_attribute(owner, name, partial(boundary.around, wrapper, getattr(owner, name))))


def change_class(instance: Any, kind: type) -> None:
    """Makes `instance` one of the subclass `kind` for good, so that every reference to it stays valid."""
    instance.__class__ = kind
