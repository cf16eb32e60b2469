"""Says what a run is guarded against and what not, at its start and in its summary."""

import math
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from d2_ddp_guard.core import NOT_CHECKED, Finding, counted, relay, terminal
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.state import StepState

_DATASET, _GROUND_TRUTH, _NUMBERS = "the dataset as a whole", "boxes and labels", "losses, gradients"
_STORED_FORMAT = "the box format before augmentation"


class Coverage(Check):
    """Learns from the first steps what cannot be checked. The job keeps this object, so it holds no model."""

    label = "what is guarded"

    def __init__(self, findings: Sequence[Finding], ranks: Comm) -> None:
        self._findings, self._ranks = findings, ranks
        self._has_begun = self._is_due = False
        self._unchecked: dict[str, str] | None = None

    def checks(self) -> list[Check]:
        """Returns this check, and one that watches for late targets after this one has retired."""
        return [self, _LateTargets(self)]

    def note_targets(self, step: StepState) -> bool:
        """Counts boxes and labels as checked. Returns True once that is settled, which it is after the first step."""
        if self._unchecked and self._unchecked.pop(_GROUND_TRUTH, None):
            self._unchecked |= _unchecked_format(step)
        return self._unchecked is not None

    def probe(self, step: StepState) -> None:
        if self._unchecked is None:
            self._unchecked = _unchecked_in(step, self._ranks.size)
            if self._ranks.is_first and (installation.is_in_force or step.run.setup.loop.is_inferred):
                self._is_due = True
        if not self._is_due:
            self.skip_until_step = math.inf

    def before_update(self, step: StepState, optimizer: Any) -> None:
        """Prints the opening lines. That comes after the first vote, and so after the notes that the vote reports."""
        if self._is_due:
            self._is_due = False
            terminal.say(*self._opening(step, self._unchecked or {}))

    before_other_update = before_update

    def begin_step(self, step: StepState) -> None:
        if not self._has_begun:
            self._has_begun = True
            relay.note(relay.Kind.GUARDED)
        if self._is_due:
            self.before_update(step, None)  # on torch 2.1, `torch.compile` hides the update

    def closing(self) -> str:
        """Returns the summary's clause on what was not checked, or an empty string."""
        left = [*(self._unchecked or ()), *self._notes()]
        return f"not checked: {', '.join(left)}" if left else ""

    def _opening(self, step: StepState, unchecked: dict[str, str]) -> list[str]:
        run, name = step.run, type(step.run.model.module).__name__
        across = ["unused parameters", "ranks that drift or fail"] * (run.comm.size > 1 and bool(run.model.wrapper))
        data = [each for each in (_DATASET, _GROUND_TRUTH, _NUMBERS) if each not in unchecked]
        if _STORED_FORMAT in unchecked:
            data = [f"each batch's augmented {each}" if each == _GROUND_TRUTH else each for each in data]
        checked = ", ".join([*data, *across, "stalls"])
        left = "; ".join([*(f"{what} ({why})" for what, why in unchecked.items()), *self._notes()])
        return [
            f"guarding {name} on {counted(self._ranks.size, 'rank')}: {checked}",
            *[f"not checked: {left}"] * bool(left),
        ]

    def _notes(self) -> list[str]:
        count = sum(each.rule == NOT_CHECKED.id for each in self._findings)
        return [f"what the {'note above says' if count == 1 else 'notes above say'}"] if count else []


class _LateTargets(Check):
    """Tells `Coverage` of targets that first appear after the first step."""

    label, needs_truths = Coverage.label, True

    def __init__(self, coverage: Coverage) -> None:
        self._coverage = coverage

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> None:
        if self._coverage.note_targets(step):
            self.skip_until_step = math.inf


def _unchecked_in(step: StepState, ranks: int) -> dict[str, str]:
    run, left = step.run, {}
    if not run.adapter.has_checked_the_dataset:
        left[_DATASET] = "the guard sees only batches in this loop; try d2-guard check"
    if not step.truths:
        left[_GROUND_TRUTH] = "no module got targets in a form that the guard knows"
    left |= _unchecked_format(step)
    if run.setup.loop.is_inferred and step.updated and not step.voted:
        left[_NUMBERS] = "the model updates itself inside its forward"
    if ranks == 1 and run.model.wrapper is None and dist.is_initialized() and dist.get_world_size() > 1:
        left["the other ranks"] = "the model is not wrapped in DistributedDataParallel, so each is guarded alone"
    return left


def _unchecked_format(step: StepState) -> dict[str, str]:
    """Returns the entry for the box format if only batches were seen, in which wrong boxes may look sound."""
    is_unseen = step.truths and not step.run.adapter.has_checked_the_dataset
    return {_STORED_FORMAT: "once clipped to the image, boxes in a wrong format look valid"} if is_unseen else {}
