"""Spares a read from a GPU: targets that were just moved there are still on the host, in the loader's batch.

The first reads show which tensor of a batch each is a copy of. From then on its values are a guess, which the step's
one read-back confirms. Targets that once have no twin are read in every step, before the model gets them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from d2_ddp_guard.pytorch import torch_private

Values = NDArray[Any]
Fetch = Callable[[Sequence[torch.Tensor]], Values]
"""The values of tensors on one device, as one vector."""

_READS_BEFORE_A_GUESS, _MOST_BATCHES_UNREAD = 2, 16
_BATCHES_KEPT = 2  # a loader may fetch one ahead
_MOST_BYTES_KEPT = 1 << 18


def read(tensors: Sequence[torch.Tensor]) -> Values:
    return _joined(tensors).cpu().numpy()


@dataclass(frozen=True)
class Guess:
    actual: torch.Tensor
    """Still on the device."""
    rescued: torch.Tensor
    """A copy that nobody waits for, should a later kernel fail. It is NaN until it arrives."""
    is_right: Callable[[Values], bool]
    """Takes the actual values."""


class Twins:
    def __init__(self) -> None:
        self._batches: deque[list[torch.Tensor | None]] = deque(maxlen=_BATCHES_KEPT)
        self._layout: object = None
        self._places: list[list[tuple[int, int]]] = []
        """For each target, the age of the batch and the place in it, of all that has so far been equal to it."""
        self._reads: list[int] = []
        """Of each target, those in which it was not empty."""
        self._unread = 0
        self._guess: Guess | None = None
        self.has_given_up = False

    def offer(self, batch: Iterable[torch.Tensor]) -> None:
        self._unread += 1
        if self._unread > _MOST_BATCHES_UNREAD:
            self._give_up()
        elif not self.has_given_up:
            tensors = list(filter(_may_be_a_target, batch))
            wanted = {at for places in self._places for _, at in places} if self._is_sure else range(len(tensors))
            self._batches.appendleft([_kept(each) if at in wanted else None for at, each in enumerate(tensors)])

    def fetch(self, tensors: Sequence[torch.Tensor]) -> Values:
        """Only the first call after `offer` may guess. The caller must then confirm `take_guess`."""
        if not (tensors[0].is_cuda and self._unread and self._batches) or any(map(torch.is_inference, tensors)):
            return read(tensors)
        # A change in place shows without a read.
        self._unread, layout = 0, (len(self._batches[0]), torch_private.edits_of(tensors))
        if layout != self._layout and not self._is_sure:
            everywhere = [(age, at) for age in range(_BATCHES_KEPT) for at in range(len(self._batches[0]))]
            self._layout, self._places, self._reads = layout, [everywhere] * len(tensors), [0] * len(tensors)
        if layout != self._layout:  # as in the last batch of an epoch
            return read(tensors)
        twins = [self._at(*places[0]) for places in self._places] if self._is_sure else []
        if [getattr(each, "shape", None) for each in twins] != [each.shape for each in tensors]:
            self._learn(tensors, values := read(tensors))
            return values
        values, actual = read(twins), _joined(tensors)  # type: ignore[arg-type]
        rescued = torch.empty(len(values), dtype=actual.dtype, device="cpu", pin_memory=True).fill_(math.nan)

        def is_right(found: Values) -> bool:
            if not (is_equal := np.array_equal(found, values, equal_nan=True)):
                self._learn(tensors, found)
            return is_equal

        self._guess = Guess(actual, rescued.copy_(actual, non_blocking=True), is_right)
        return values

    def take_guess(self) -> Guess | None:
        """That of the last `fetch`, if it made one."""
        guess, self._guess = self._guess, None
        return guess

    @property
    def _is_sure(self) -> bool:
        return min(self._reads, default=0) >= _READS_BEFORE_A_GUESS

    def _learn(self, tensors: Sequence[torch.Tensor], values: Values) -> None:
        def is_twin(place: tuple[int, int], tensor: torch.Tensor, own: Values) -> bool:
            twin = self._at(*place)
            return twin is not None and twin.shape == tensor.shape and np.array_equal(read([twin]), own, equal_nan=True)

        self._reads = [count + bool(each.numel()) for count, each in zip(self._reads, tensors, strict=True)]
        self._places = [
            [place for place in places if is_twin(place, tensor, own)]
            for places, tensor, own in zip(self._places, tensors, parts_of(values, tensors), strict=True)
        ]
        if not all(self._places):
            self._give_up()

    def _at(self, age: int, place: int) -> torch.Tensor | None:
        return self._batches[age][place] if age < len(self._batches) and place < len(self._batches[age]) else None

    def _give_up(self) -> None:
        self.has_given_up = True
        self._batches.clear()


def parts_of(values: Values, tensors: Sequence[torch.Tensor]) -> list[Values]:
    parts, end = [], 0
    for tensor in tensors:
        parts.append(values[end : (end := end + tensor.numel())])
    return parts


def _may_be_a_target(tensor: torch.Tensor) -> bool:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())
    return tensor.is_cpu and is_plain and tensor.ndim <= 2


def _kept(tensor: torch.Tensor) -> torch.Tensor | None:
    """Itself, so that later edits show, unless it holds a worker's file descriptor or the memory of a larger one."""
    if tensor.nbytes > _MOST_BYTES_KEPT:
        return None
    is_light = not tensor.is_shared() and tensor.untyped_storage().nbytes() <= _MOST_BYTES_KEPT
    return tensor if is_light else tensor.detach().clone()


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    exact = torch.float32 if tensors[0].device.type == "mps" else torch.float64
    return torch.cat([each.detach().as_subclass(torch.Tensor).reshape(-1).to(exact) for each in tensors])
