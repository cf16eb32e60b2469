"""What the ranks must have alike: the names of their losses, the iteration at which they start, and their news."""

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.rules.agreement import compare, compare_leniently, first_of_each_rule, loss_keys_differ
from d2_ddp_guard.distributed.transport.comm import digest
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.state import StepState


class LossNamesCheck(Check):
    label, ballot_width = "loss names", 2
    _reported: frozenset[str] = frozenset()
    _last: tuple[object, int] = None, 0

    def ballot(self, step: StepState) -> list[int]:
        if step.logged_losses != self._last[0]:
            self._last = step.logged_losses, digest("\0".join(_names(step)).encode())
        return [self._last[1], -self._last[1]]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        """The names themselves travel only when they differ."""
        step.missing_losses = ()
        if tally[0] == -tally[1]:
            return None
        everything, news, findings = step.run.comm.gather_broadcast(mine := _names(step), self._judge)
        self._reported = self._reported.union(news)
        step.missing_losses = [name for name in everything if name not in mine]
        return findings

    def _judge(self, everyones: dict[int, list[str]]) -> tuple[list[str], list[str], list[Finding]]:
        everything = sorted({name for names in everyones.values() for name in names})
        lacking = {name: [rank for rank, names in everyones.items() if name not in names] for name in everything}
        news = {name: ranks for name, ranks in lacking.items() if ranks and name not in self._reported}
        return everything, list(news), [loss_keys_differ(news)] if news else []


class ResumeCheck(Check):
    label = "the first iteration"

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        if step.run.rounds > 1 or step.voted:
            return None
        # Under a trainer, a rank that starts later takes fewer steps. A loop of the user's may count as it likes.
        rule = compare if step.run.setup.is_trainer else compare_leniently
        return step.run.comm.compare({"resume iteration": str(step.run.history.first_iteration)}, rule)


class NewsCheck(Check):
    label, ballot_width = "what other ranks have found", 1

    def ballot(self, step: StepState) -> list[int]:
        return [bool(step.run.deferred_findings)]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        if not tally[0]:
            return None
        mine, step.run.deferred_findings = [each.to_json() for each in step.run.deferred_findings], []
        stored = step.run.comm.gather_broadcast(mine, lambda told: first_of_each_rule(told.values()))
        return [Finding.from_json(each) for each in stored]


def _names(step: StepState) -> list[str]:
    return sorted(map(str, step.logged_losses))
