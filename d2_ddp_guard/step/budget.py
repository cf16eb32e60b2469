"""How much training data may be dropped before the run is no longer the one that was meant."""

from dataclasses import dataclass, replace

from d2_ddp_guard.core.finding import Finding

FREE_OBJECTS = 50
MOST_SHARE = 0.05


@dataclass
class DropBudget:
    """For one rank."""

    seen: int = 0
    dropped: int = 0

    def spend(self, finding: Finding) -> Finding:
        """`finding` as a warning that says what was dropped, or as an error once too much was."""
        self.dropped += finding.count
        if self.dropped <= max(FREE_OBJECTS, MOST_SHARE * self.seen):
            told = "the guard dropped the object and went on (GUARD.ON_BAD_SAMPLE drop)"
            return replace(finding, severity="warning", evidence=[*finding.evidence, told])
        told = (
            f"the guard has dropped {self.dropped:,} of {self.seen:,} objects on this rank, "
            f"past its budget of {MOST_SHARE:.0%}"
        )
        return replace(finding, severity="error", evidence=[*finding.evidence, told])
