"""A rule about a step. The methods stand in the order in which a step calls them, and each default does nothing."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.state import RunState, StepState

Findings = Iterable[Finding] | None
WAKING_METHODS = frozenset({"explain", "undo", "before_saving"})


class Check:
    """It returns findings, and never prints or stops. One that raises is reported and dropped, on all ranks if it
    votes. Only `settle` may talk to other ranks."""

    label = "a check"
    """What it checks, for the message when it breaks."""
    ballot_width = 0
    skip_until_step: float = 0
    """Before the step of this number it costs nothing: only its part in the vote and `WAKING_METHODS` are called."""

    def on_start(self, run: RunState) -> Findings:
        """When the model is attached. Its findings are those of every rank."""

    def begin_step(self, step: StepState) -> Findings:
        """Before the batch is loaded."""

    def before_forward(self, step: StepState, call: Call) -> Findings:
        """Of a pass that records a graph."""

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        """Before any object is dropped."""

    def modules(self) -> Mapping[str, torch.nn.Module]:
        """Those for which `before_module` and `after_module` are called."""
        return {}

    def before_module(self, step: StepState, name: str, call: Call) -> Findings:
        return None

    def after_module(self, step: StepState, name: str, output: Any) -> Findings:
        return None

    def before_reduction(self, step: StepState) -> Findings:
        """Under DDP: the gradients are complete, and still this rank's own."""

    def after_reduction(self, step: StepState) -> Findings:
        return None

    def probe(self, step: StepState) -> Findings:
        """After backward. It adds to `step.probes`, and reads nothing from a device itself."""

    def ballot(self, step: StepState) -> Sequence[int]:
        """`ballot_width` numbers. Their tally is the maximum over the ranks."""
        return ()

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        """On all of `step.run.comm` together, with the same tally. Its findings are those of every rank."""

    def before_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> Findings:
        return None

    def before_other_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> Findings:
        """By an optimizer that holds none of the model's parameters."""

    def explain(self, step: StepState, error: BaseException, files: Sequence[str]) -> Findings:
        """The cause of an exception, in a step or between two. `files` were being read, if it came from the loader."""

    def undo(self, step: StepState) -> Findings:
        """The step is skipped, or has stopped the run, for a value that is not finite."""

    def before_saving(self, step: StepState) -> Findings:
        """On the rank that saves, also between steps."""
