"""Drives a `Session` from a plain loop: each batch that the loop takes from `guard.steps` is one step."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Generic, TypeVar, cast

from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.runtime.boundary import Boundary, contained
from d2_ddp_guard.step.plain import loaded
from d2_ddp_guard.step.state import StepState

T = TypeVar("T")


class Steps(Generic[T]):
    """Stands in for a loader: each `for` is a new pass over it, and its attributes are the loader's.

    Each `for` gets a generator of its own, so `break` ends the step even if a progress bar keeps this object. A `for`
    that follows calls of `next` on this object goes on from where they stopped.
    """

    def __init__(self, boundary: Boundary, session: Session | None, batches: Iterable[T], start: int | None) -> None:
        """Takes no session if `boundary` is off, and then only passes on the batches."""
        self._boundary = boundary
        self._session = cast(Session, session)
        self._batches = batches
        self._start = start
        self._taken_by_next: Iterator[T] | None = None
        self._is_exhausted = False
        self._last_step: Callable[[], StepState | None] = lambda: None
        """Returns the step that this object began last. Another loop may have begun one since."""

    def __iter__(self) -> Iterator[T]:
        batches = None if self._is_exhausted else self._taken_by_next
        self._taken_by_next = None
        if batches is None:
            self._begin_pass()
            batches = iter(self._batches)
        return self._each_step(batches)

    def __next__(self) -> T:
        if self._taken_by_next is None:
            self._begin_pass()
            self._taken_by_next = iter(self._batches)
            self._is_exhausted = False
        try:
            return self._boundary.around(self._next_step, next, self._taken_by_next)
        except StopIteration:
            self._is_exhausted = True
            raise

    def __bool__(self) -> bool:
        return bool(self._batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    @contained
    def close(self) -> None:
        """Leaves the loop, if the session's current step is this object's."""
        if self._last_step() is self._session.step:
            self._last_step = lambda: None
            self._session.leave_loop()

    __del__ = close

    @contained
    def _begin_pass(self) -> None:
        self._session.start_afresh_if_stopped()

    def _each_step(self, batches: Iterator[T]) -> Iterator[T]:
        with closing(self), suppress(StopIteration):
            while True:
                yield self._boundary.around(self._next_step, next, batches)

    def _next_step(self, take: Callable[[Iterator[T]], T], batches: Iterator[T]) -> T:
        """Ends the step before, begins a new one, and takes its batch."""
        session = self._session
        try:
            if session.progress.in_step:
                session.end_step()
            session.begin_step(self._start)
        finally:  # after a stop too, `close` must leave the loop
            self._last_step = weakref.ref(session.step)
        self._start = None
        try:
            batch = take(batches)
        except StopIteration:
            session.cancel_step()
            session.leave_loop()
            raise
        session.after_loading()
        loaded.note_batch(batches, batch)
        session.check_dataset(self._batches)
        return batch


class SizedSteps(Steps[T]):
    """Stands in for a loader that has a length. Scripts test for one with `hasattr`."""

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]
