"""The state of every random generator that a training step draws from."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class RandomState:
    python: Any
    numpy: Any
    cpu: torch.Tensor
    cuda: torch.Tensor | None = None

    @classmethod
    def now(cls, device: torch.device | None = None) -> "RandomState":
        """`device` is the model's, which need not be the current one."""
        cuda = torch.cuda.get_rng_state(device) if device and device.type == "cuda" else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda)

    def restore(self, device: torch.device | None = None) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.cuda is not None and device and device.type == "cuda":
            torch.cuda.set_rng_state(self.cuda, device)

    def same_as(self, other: "RandomState") -> bool:
        same_numpy = all(np.array_equal(mine, theirs) for mine, theirs in zip(self.numpy, other.numpy, strict=True))
        return same_numpy and self.python == other.python and torch.equal(self.cpu, other.cpu)


@contextmanager
def random_state_kept() -> Iterator[Callable[[], bool]]:
    """Yields a function that tells whether the code inside has drawn or seeded so far."""
    before = RandomState.now()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield lambda: not before.same_as(RandomState.now())
    finally:
        before.restore()
