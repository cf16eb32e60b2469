"""What becomes of the faults in a sample: a report, a dropped object, or a stop."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import Fault
from d2_ddp_guard.step.adapter import SampleFindings
from d2_ddp_guard.step.budget import DropBudget, ImageBudget
from d2_ddp_guard.step.state import StepState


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
