"""Tracks which parameters got a gradient on which rank. This is the DDP wrapper's part of each step's vote."""

import numpy as np
import torch
from numpy.typing import NDArray

from d2_ddp_guard.ddp.backward import Pass
from d2_ddp_guard.distributed.transport import wire
from d2_ddp_guard.distributed.transport.comm import Comm

_SKIPPED, _USED, _HAS_GRADIENT = range(3)


class ParameterUsage:
    """Holds this rank's use of parameters since the last vote, and the history of their use that all ranks share."""

    def __init__(self, named_parameters: dict[str, torch.nn.Parameter], earlier: "ParameterUsage | None") -> None:
        """Starts tracking `named_parameters`. Those that `earlier` also tracked keep their history."""
        self.parameters = named_parameters
        self.names = list(named_parameters)
        self.steps: int = earlier.steps if earlier else 0
        self.open = False
        """True if a backward pass has ended, and its tally has not yet been added to the history."""
        self._parameters = list(named_parameters.values())
        self._unused: set[int] = set()
        self._skipped: list[set[int]] = []
        """Two sets of indices: parameters that some earlier forward skipped, and those that the latest skipped.

        A forward skips a parameter if none of its backward passes uses it. `_unused` holds those that no pass since the
        last vote has used.
        """
        self.is_new_forward = True
        self._empty: set[int] = set()
        self._skipped_on: dict[int, list[int]] = {}
        past = dict(zip(earlier.names, earlier._ever.T, strict=True)) if earlier else {}
        rows = [past.get(name, (False, False)) for name in self.names]
        self._ever: NDArray[np.bool_] = np.array(rows, bool).reshape(-1, 2).T.copy()
        """Two rows of flags, `_SKIPPED` and `_USED`: whether any rank has ever skipped, or used, each parameter."""
        self.had_gradient: NDArray[np.int64] = np.zeros(len(self.names), dtype=np.int64)
        """Nonzero for each parameter that had a gradient on any rank at the last vote."""
        if earlier and earlier.names == self.names:
            self.had_gradient = earlier.had_gradient
        self._last_ballot: tuple[object, NDArray[np.int64]] = None, self.had_gradient
        self._last_tally, self._had_a_pass = b"", False

    def add(self, finished: Pass) -> None:
        """Records which parameters a finished backward pass did not use."""
        if self.is_new_forward or not self._skipped:
            self._skipped, self.is_new_forward = [set().union(*self._skipped), finished.unused], False
        self._skipped[-1] = self._skipped[-1] & finished.unused
        self._unused = self._unused & finished.unused if self.open else finished.unused
        self._empty = finished.empty | (self._empty & finished.unused)
        self.open = True

    def ballot(self) -> NDArray[np.int64]:
        """Returns this rank's flags for the vote: rows `_SKIPPED`, `_USED` and `_HAS_GRADIENT`, flattened.

        Most steps are like the one before, and get the same cached array.
        """
        skipped = set().union(*self._skipped)
        if (facts := (self.open, skipped, self._unused, self._empty)) != self._last_ballot[0]:
            ballot = np.zeros((3, len(self.names)), dtype=np.int64)
            if self.open:
                ballot[[_USED, _HAS_GRADIENT]] = 1
                ballot[_SKIPPED, list(skipped)], ballot[_USED, list(self._unused)] = 1, 0
                ballot[_HAS_GRADIENT, list(self._empty)] = 0
            self._last_ballot = facts, ballot.ravel()
        return self._last_ballot[1]

    def ballot_of_joined(self) -> NDArray[np.int64]:
        """Returns the ballot of a rank that has run out of batches under `join()`.

        As in stock DDP, it keeps claiming a gradient for the parameters that had one before.
        """
        return np.concatenate([np.zeros(2 * len(self.names), dtype=np.int64), self.had_gradient])

    def clear_placeholders(self, tally: NDArray[np.int64]) -> None:
        """Resets `.grad` to None where only the reducer filled it in, and no rank had a gradient.

        Momentum and weight decay then leave those parameters alone.
        """
        self.had_gradient = tally[_HAS_GRADIENT * len(self.names) :]
        for index in self._empty:
            if not self.had_gradient[index]:
                self._parameters[index].grad = None
        self._empty = set()

    def ask_who_skipped(self, tally: NDArray[np.int64], comm: Comm) -> dict[str, list[int]]:
        """Returns the ranks that skipped each parameter that is skipped for the first time.

        All ranks must call it, since it runs a collective unless those ranks are already known.
        """
        if tally.tobytes() == self._last_tally:
            return {}
        new = np.flatnonzero(tally.reshape(3, -1)[_SKIPPED].astype(bool) & ~self._ever[_SKIPPED]).tolist()
        if not self._skipped_on.keys() >= set(new):
            mine = sorted(set().union(*self._skipped).intersection(new))
            runs = comm.gather_broadcast(mine, lambda told: _runs_that_skipped(new, told))
            self._skipped_on |= {index: list(wire.ranks_in(each)) for index, each in zip(new, runs, strict=True)}
        return {self.names[index]: self._skipped_on[index] for index in new}

    def settle(self, tally: NDArray[np.int64], comm: Comm) -> dict[str, list[int]]:
        """Adds `tally` to the history, and returns the result of `ask_who_skipped`. All ranks must call it."""
        self.clear_placeholders(tally)
        new = self.ask_who_skipped(tally, comm)
        if tally.tobytes() != self._last_tally:
            seen = tally.reshape(3, -1)[:_HAS_GRADIENT].astype(bool)
            self._last_tally, self._had_a_pass = tally.tobytes(), bool(seen.any())
            self._ever |= seen
        self.steps += self._had_a_pass
        self._unused, self._skipped, self._skipped_on, self.open = set(), [], {}, False
        return new

    def never_used(self) -> set[str]:
        return {self.names[index] for index in np.flatnonzero(~self._ever[_USED])}


def _runs_that_skipped(indices: list[int], told: dict[int, list[int]]) -> list[list[int]]:
    """Returns the run-length encoded ranks that skipped each of `indices`. `told` has each rank's skipped indices."""
    skipped_by = {rank: set(each) for rank, each in told.items()}
    return [wire.as_runs([rank for rank, each in skipped_by.items() if index in each]) for index in indices]
