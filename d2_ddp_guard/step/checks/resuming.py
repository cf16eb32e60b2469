"""All ranks start at the same iteration."""

from collections.abc import Sequence

from d2_ddp_guard.dist.rules.agreement import compare
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.state import StepState


class ResumeCheck(Check):
    label = "the first iteration"

    def settle(self, step: StepState, tally: Sequence[int]) -> Findings:
        if step.run.rounds > 1 or step.voted:
            return None
        return compare(step.run.comm.group_by_value({"resume iteration": str(step.run.history.first_iteration)}))
