"""What becomes of a faulty sample or step: a report, a drop, a skip or a stop.

The budgets say how much may be dropped, replaced or skipped before the run is no longer the one that was meant.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from d2_ddp_guard.core import Finding, Terms
from d2_ddp_guard.data import Fault
from d2_ddp_guard.step.adapter import SampleFindings
from d2_ddp_guard.step.state import StepState

FREE_OBJECTS = 50
FREE_STEPS, MOST_STEPS_IN_A_ROW = 25, 10
FREE_FILES, MOST_FILES_NAMED = 10, 1000
MOST_SHARE, MOST_SHARE_OF_FEW_FILES = 0.05, 0.25


class SamplePolicy:
    def __init__(self, lost_files: list[str]) -> None:
        self._objects, self._images = DropBudget(), ImageBudget(lost_files)

    def count(self, images: int, objects: int) -> None:
        self._images.seen += images
        self._objects.seen += objects

    def judge(
        self, step: StepState, faults: Sequence[Fault], dropped: Sequence[Fault], earlier: SampleFindings
    ) -> Iterator[tuple[Finding, Hashable]]:
        """Each finding at its final severity, with the key under which it recurs. `dropped` are among `faults`."""
        run, gone = step.run, [*earlier.dropped, *(fault.finding for fault in dropped)]
        for finding in earlier.replaced:
            spent, key = self._images.spend(finding, run.adapter.terms)
            run.counts.replaced_images += spent.severity != "error"
            yield spent, key
        kept = [*earlier.kept, *(fault.finding for fault in faults if fault.finding not in gone)]
        yield from ((finding, None) for finding in run.settings.apply_policy(kept))
        self._objects.seen += sum(finding.count for finding in earlier.dropped)
        for finding in gone:
            before_any_update = step.number <= 1 and finding.severity == "error"
            if run.settings.on_bad_sample == "stop" or finding.rule in run.settings.stop or before_any_update:
                yield replace(finding, severity="error"), None
            else:
                spent = self._objects.spend(finding, run.adapter.terms)
                run.counts.dropped_objects += finding.count if spent.severity != "error" else 0
                yield spent, None


@dataclass
class DropBudget:
    """For one rank."""

    seen: int = 0
    dropped: int = 0

    def spend(self, finding: Finding, terms: Terms) -> Finding:
        """`finding` as a warning that says what was dropped, or as an error once too much was."""
        self.dropped += finding.count
        if self.dropped <= max(FREE_OBJECTS, MOST_SHARE * self.seen):
            told = f"the guard dropped the object and went on ({terms.setting('on_bad_sample', 'drop')})"
            return replace(finding, severity="warning", evidence=[*finding.evidence, told])
        told = (
            f"the guard has dropped {self.dropped:,} of {self.seen:,} objects on this rank, "
            f"past its budget of {MOST_SHARE:.0%}"
        )
        return replace(finding, severity="error", evidence=[*finding.evidence, told])


@dataclass
class SkipBudget:
    """The same on every rank."""

    skipped: int = 0
    in_a_row: int = 0
    last: int = -1

    @property
    def key(self) -> int:
        """For the reporter: the first skips are reported one by one."""
        return min(self.skipped, FREE_STEPS)

    def spend(self, step: int) -> None:
        self.in_a_row = self.in_a_row + 1 if step == self.last + 1 else 1
        self.skipped, self.last = self.skipped + 1, step

    def judge(self, finding: Finding, step: int, terms: Terms) -> Finding:
        """`finding` as a warning that says its step is skipped, or as an error if one more skip is too many."""
        if step == self.last + 1 and self.in_a_row >= MOST_STEPS_IN_A_ROW:
            told = f"the guard has skipped the {self.in_a_row} steps before this one, which is its budget"
        elif self.skipped >= max(FREE_STEPS, MOST_SHARE * step):
            told = f"the guard has skipped {self.skipped:,} of {step:,} steps, past its budget of {MOST_SHARE:.0%}"
        else:
            told = f"all ranks skipped this update and went on ({terms.setting('on_bad_step', 'skip')})"
            fix = "if this recurs, let one such step stop the run: the guard then finds the image and the module"
            return replace(finding, severity="warning", evidence=[*finding.evidence, told], fix=fix)
        return replace(finding, severity="error", evidence=[*finding.evidence, told])


@dataclass
class ImageBudget:
    """For one rank. In a small dataset, one bad file is a large share of every epoch."""

    files: list[str]
    seen: int = 0
    replaced: int = 0

    def spend(self, finding: Finding, terms: Terms) -> tuple[Finding, str | None]:
        """As `DropBudget.spend`, with a key under which the reporter names each file once."""
        self.replaced += 1
        name = str(finding.examples[0].get("file_name"))
        if name not in self.files and len(self.files) < MOST_FILES_NAMED:
            self.files.append(name)
        key, share = name if name in self.files else None, self.replaced / max(self.seen, 1)
        is_too_much = share > MOST_SHARE_OF_FEW_FILES and self.replaced > FREE_OBJECTS
        if not (is_too_much or (len(self.files) > FREE_FILES and share > MOST_SHARE)):
            told = f"the guard trained on another image in its place ({terms.setting('on_bad_sample', 'drop')})"
            return replace(finding, severity="warning", evidence=[*finding.evidence, told]), key
        told = f"the guard has replaced {self.replaced:,} of {self.seen:,} images on this rank, past its budget"
        return replace(finding, severity="error", evidence=[*finding.evidence, told]), key
