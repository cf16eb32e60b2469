"""Chooses `device_ids` for a DDP wrapper whose framework guesses them from `LOCAL_RANK`, or leaves them out."""

from collections.abc import Collection, Sequence
from typing import Any


def device_ids_for(devices: Collection[str], guessed: Sequence[Any] | None, gpus: int) -> Sequence[Any] | None:
    """Returns the `device_ids` for a model whose parameters are on `devices`, in a process that sees `gpus` GPUs.

    A `guessed` value that reveals a real fault is kept, so that `device-mismatch` reports it.
    """
    if len(devices) != 1:
        return guessed
    kind, _, index = next(iter(devices)).partition(":")
    if kind == "cpu":
        return None
    # A scheduler that shows each rank one GPU calls it 0, whatever the local rank is.
    sees_only_its_own = kind == "cuda" and gpus == 1
    return [int(index or 0)] if not guessed or sees_only_its_own else guessed
