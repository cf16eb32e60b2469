"""Checks that the ranks agree on their loss names and first iteration, and shares deferred findings among them."""

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.rules.agreement import compare, compare_leniently, first_of_each_rule, loss_keys_differ
from d2_ddp_guard.distributed.transport.comm import digest
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.state import StepState


class LossNamesCheck(Check):
    """Checks that all ranks log the same loss names, by adding a digest of them to each vote."""

    label, ballot_width = "loss names", 2
    compares_ranks = True
    _reported: frozenset[str] = frozenset()
    _last: tuple[object, int] = None, 0

    def ballot(self, step: StepState) -> list[int]:
        if step.logged_losses != self._last[0]:
            self._last = step.logged_losses, digest("\0".join(_names(step)).encode())
        return [self._last[1], -self._last[1]]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        """Gathers the names if the digests differ, and sets `step.missing_losses` to those that this rank lacks."""
        step.missing_losses = ()
        if tally[0] == -tally[1]:
            return None
        everything, news, findings = step.run.comm.gather_broadcast(mine := _names(step), self._judge)
        self._reported = self._reported.union(news)
        step.missing_losses = [name for name in everything if name not in mine]
        return findings

    def _judge(self, everyones: dict[int, list[str]]) -> tuple[list[str], list[str], list[Finding]]:
        """Returns all names, those newly found missing on some rank, and the finding for them.

        Runs on the first rank.
        """
        everything = sorted({name for names in everyones.values() for name in names})
        lacking = {name: [rank for rank, names in everyones.items() if name not in names] for name in everything}
        news = {name: ranks for name, ranks in lacking.items() if ranks and name not in self._reported}
        return everything, list(news), [loss_keys_differ(news)] if news else []


class ResumeCheck(Check):
    """Checks in the first vote that all ranks start from the same iteration."""

    label = "the first iteration"
    compares_ranks = True

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        self.needs_vote = step.run.rounds <= 1
        if step.run.rounds > 1 or step.voted:
            return None
        # Under a trainer, a rank that starts later takes fewer steps, which is an error. A user's loop may count as it
        # likes, so it gets a warning.
        rule = compare if step.run.setup.loop.is_trainer else compare_leniently
        return step.run.comm.compare({"resume iteration": str(step.run.history.first_iteration)}, rule)


class NewsCheck(Check):
    """Merges the `deferred_findings` of all ranks in the next vote, so that each is reported once."""

    label, ballot_width = "what other ranks have found", 1
    ignores_empty_tallies = True

    def ballot(self, step: StepState) -> list[int]:
        return [bool(step.run.deferred_findings)]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        mine, step.run.deferred_findings = [each.to_json() for each in step.run.deferred_findings], []
        stored = step.run.comm.gather_broadcast(mine, lambda told: first_of_each_rule(told.values()))
        return [Finding.from_json(each) for each in stored]


def _names(step: StepState) -> list[str]:
    return sorted(map(str, step.logged_losses))
