"""The driver of a plain loop."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Stepping(Protocol):
    def start_afresh_if_stopped(self) -> bool: ...
    def begin_step(self, iteration: int | None = None) -> None: ...
    def after_loading(self) -> None: ...
    def end_step(self) -> None: ...
    def cancel_step(self) -> None: ...
    def leave_loop(self) -> None: ...
    def check_dataset(self, dataset: Any) -> None: ...


class Steps(Generic[T]):
    """Stands in for a loader: each `for` is a new pass over it, and its attributes are the loader's.

    Each `for` gets a generator of its own, so `break` ends the step even if a progress bar keeps this object. A `for`
    that follows calls of `next` on this object goes on from where they stopped.
    """

    def __init__(self, guard: Stepping, batches: Iterable[T], start: int | None) -> None:
        self._guard, self._batches, self._start = guard, batches, start
        self._taken_by_next: Iterator[T] | None = None
        self._is_exhausted = self._in_step = False

    def __iter__(self) -> Iterator[T]:
        begun, self._taken_by_next = None if self._is_exhausted else self._taken_by_next, None
        return self._each_step(self._begin_pass() if begun is None else begun)

    def __next__(self) -> T:
        if self._taken_by_next is None:
            self._taken_by_next = self._begin_pass()
        return self._next_step(self._taken_by_next)

    def __bool__(self) -> bool:
        return bool(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def close(self) -> None:
        if self._in_step:
            self._in_step = False
            self._guard.leave_loop()

    __del__ = close

    def _begin_pass(self) -> Iterator[T]:
        self._is_exhausted = False
        if self._guard.start_afresh_if_stopped():
            self._in_step = False
        return iter(self._batches)

    def _each_step(self, batches: Iterator[T]) -> Iterator[T]:
        with closing(self), suppress(StopIteration):
            while True:
                yield self._next_step(batches)

    def _next_step(self, batches: Iterator[T]) -> T:
        if self._in_step:
            self._guard.end_step()
        self._guard.begin_step(self._start)
        self._start, self._in_step = None, True
        try:
            batch = next(batches)
        except StopIteration:
            self._is_exhausted = True
            self._guard.cancel_step()
            self.close()
            raise
        self._guard.after_loading()
        self._guard.check_dataset(self._batches)
        return batch


class SizedSteps(Steps[T]):
    """Stands in for a loader that has a length. Scripts test for one with `hasattr`."""

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]
