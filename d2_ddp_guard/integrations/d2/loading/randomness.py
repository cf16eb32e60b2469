"""Runs the user's code for a check without moving the run's random state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from d2_ddp_guard.pytorch.randomness import RandomState


@contextmanager
def random_state_kept() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether the code inside has drawn or seeded so far."""
    before = RandomState.now()
    try:
        yield lambda: not before.same_as(RandomState.now())
    finally:
        before.restore()
