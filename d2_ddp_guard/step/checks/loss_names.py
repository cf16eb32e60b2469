"""Which loss names each rank has in a step."""

from collections.abc import Sequence

from d2_ddp_guard.dist.comm import digest
from d2_ddp_guard.dist.rules.agreement import loss_keys_differ
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.state import StepState


class LossNamesCheck(Check):
    label, ballot_width = "loss names", 2

    def __init__(self) -> None:
        self._reported: set[str] = set()

    def ballot(self, step: StepState) -> Sequence[int]:
        mine = digest("\0".join(_names(step)).encode())
        return [mine, -mine]

    def settle(self, step: StepState, tally: Sequence[int]) -> Findings:
        """The names themselves travel only when they differ."""
        step.missing_losses = ()
        if tally[0] == -tally[1]:
            return None
        comm, mine = step.run.comm, _names(step)
        everyones = dict(zip(comm.members, comm.gather(mine), strict=True))
        everything = sorted({name for names in everyones.values() for name in names})
        lacking = {name: [rank for rank, names in everyones.items() if name not in names] for name in everything}
        news = {name: ranks for name, ranks in lacking.items() if ranks and name not in self._reported}
        self._reported.update(news)
        step.missing_losses = [name for name in everything if name not in mine]
        return [loss_keys_differ(news)] if news else None


def _names(step: StepState) -> list[str]:
    return sorted(map(str, step.logged_losses))
