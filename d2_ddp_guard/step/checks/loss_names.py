"""Which loss names each rank has in a step."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.rules.agreement import loss_keys_differ


class LossNames:
    def __init__(self, ranks: Comm) -> None:
        self.missing: list[str] = []
        """After the vote: the names that other ranks have in this step, and this one lacks."""
        self._ranks = ranks
        self._known: list[str] = []
        self._mine: set[str] = set()
        self._reported: set[str] = set()

    def declare(self, names: Iterable[object]) -> None:
        self._mine = {str(name) for name in names}

    def ballot(self) -> NDArray[np.int64]:
        has = [name in self._mine for name in self._known]
        return np.array([sum(has) < len(self._mine), *has, *(not each for each in has)], dtype=np.int64)

    def settle(self, tally: NDArray[np.int64]) -> list[Finding]:
        """Collective. The names themselves travel only when one is new, or is missed for the first time."""
        on_some, not_on_all = tally[1:].reshape(2, -1)
        uneven = [self._known[at] for at in np.flatnonzero(on_some & not_on_all)]
        findings = []
        if tally[0] or not self._reported.issuperset(uneven):
            camps = self._ranks.group_by_value(sorted(self._mine))
            everything = sorted({name for _, names in camps for name in names})
            self._known = sorted({*self._known, *everything})
            lacking = {
                name: sorted(r for ranks, names in camps if name not in names for r in ranks) for name in everything
            }
            uneven = [name for name in everything if lacking[name]]
            if news := {name: lacking[name] for name in uneven if name not in self._reported}:
                findings.append(loss_keys_differ(news))
            self._reported.update(uneven)
        self.missing = [name for name in uneven if name not in self._mine]
        return findings
