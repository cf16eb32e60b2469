"""Runs the user's code for a check without moving the run's random state."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def random_state_kept() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether the code inside has drawn or seeded so far."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()

    def moved() -> bool:
        same_numpy = pickle.dumps(np.random.get_state()) == pickle.dumps(numpy)
        return not (same_numpy and random.getstate() == python and torch.equal(torch.get_rng_state(), cpu))

    try:
        yield moved
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
