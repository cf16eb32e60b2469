"""The driver of a plain loop."""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Stepping(Protocol):
    def begin_step(self, iteration: int | None = None) -> None: ...
    def note_batch(self, batch: Any) -> None: ...
    def after_loading(self) -> None: ...
    def end_step(self) -> None: ...
    def cancel_step(self) -> None: ...
    def leave_loop(self) -> None: ...
    def check_dataset(self, dataset: Any) -> None: ...


class Steps(Generic[T]):
    """Each `for` gets a generator of its own, so `break` ends the step even if a progress bar keeps this object."""

    def __init__(self, guard: Stepping, batches: Iterable[T], start: int | None) -> None:
        self._guard, self._batches, self._start = guard, batches, start
        self._iterator: Iterator[T] | None = None
        self._in_step = False

    def __iter__(self) -> Iterator[T]:
        with closing(self), suppress(StopIteration):
            while True:
                yield next(self)

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = iter(self._batches)
        if self._in_step:
            self._guard.end_step()
        self._guard.begin_step(self._start)
        self._start, self._in_step = None, True
        try:
            batch = next(self._iterator)
        except StopIteration:
            self._guard.cancel_step()
            self.close()
            raise
        self._guard.note_batch(batch)
        self._guard.after_loading()
        self._guard.check_dataset(self._batches)
        return batch

    def close(self) -> None:
        if self._in_step:
            self._in_step = False
            self._guard.leave_loop()

    __del__ = close
