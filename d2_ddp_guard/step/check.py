"""Defines the base class of every check that looks at a training step, be it the guard's or the user's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.state import RunState, StepState

Findings = Iterable[Finding] | None
WAKING_METHODS = frozenset({"on_new_optimizer", "explain", "undo", "before_saving"})


class Check:
    """Looks at each step, and returns or yields findings. It never prints, stops or changes anything itself.

    Override the methods that you need; they stand in the order in which a step calls them. A check that raises is
    reported and turned off, and training goes on.

    Users' checks may rely on `label`, `on_batch`, `probe` and `before_update`, as docs/checks.md describes them. The
    other members serve the guard's own checks, and may change.
    """

    label = "a check"
    """Names what it checks, in the message when it breaks. The default stands for its class's name."""
    ballot_width = 0
    """How many numbers `ballot` returns."""
    skip_until_step: float = 0
    """The number of the first step that calls it again. Until then only the vote and `WAKING_METHODS` do."""
    compares_ranks = False
    """True if all that it does is to compare ranks, so that a job of one rank leaves it out."""
    needs_vote = True
    """False once `ballot` would only return zeros, and `settle` do nothing. Neither is called from then on."""
    ignores_empty_tallies = False
    """True if `settle` has nothing to do while every rank's ballot is all zeros, and need not be called then."""
    needs_truths = False
    """True if `on_batch` has nothing to do for a batch without ground truth, and need not be called for one."""

    def on_start(self, run: RunState) -> Findings:
        """Is called when the model is attached. Its findings count as those of every rank."""

    def begin_step(self, step: StepState) -> Findings:
        """Is called before the batch is loaded."""

    def before_forward(self, step: StepState, call: Call) -> Findings:
        """Is called before each forward pass that records a graph."""

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        """Is called with the model's arguments and each image's ground truth, before any object is dropped."""

    def modules(self) -> Mapping[str, torch.nn.Module]:
        """Returns the modules for which `before_module` and `after_module` are called."""
        return {}

    def before_module(self, step: StepState, name: str, call: Call) -> Findings:
        """Is called before the forward of the module that `modules` lists under `name`."""

    def after_module(self, step: StepState, name: str, output: Any) -> Findings:
        """Is called after that module's forward."""

    def after_forward(self, step: StepState, output: Any) -> Findings:
        """Is called with the model's output, while its graph is whole."""

    def before_reduction(self, step: StepState) -> Findings:
        """Is called under DDP when the gradients are complete, and still this rank's own."""

    def after_reduction(self, step: StepState) -> Findings:
        """Is called under DDP once the reducer has written the averaged gradients back."""

    def probe(self, step: StepState) -> Findings:
        """Is called after backward. It adds tensors to `step.probes`, and should read nothing from a device itself."""

    def ballot(self, step: StepState) -> Sequence[int]:
        """Returns `ballot_width` numbers for the step's vote. Their tally is the maximum over the ranks."""
        return ()

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        """Is called on all ranks of `step.run.comm` with the same tally, and is the only place for further collectives.

        Its findings count as those of every rank. All ranks drop a check together that has broken on one.
        """

    def on_new_optimizer(self, step: StepState) -> Findings:
        """Lets a check that rests wake up for an optimizer.

        It is called just before the first update of any optimizer, and again before its first update of this model.
        """

    def before_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> Findings:
        """Is called before an optimizer updates the model, after any clipping."""

    def before_other_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> Findings:
        """Is called before the update of an optimizer that holds none of the model's parameters."""

    def explain(self, step: StepState, error: BaseException, files: Sequence[str]) -> Findings:
        """Returns the cause of an exception. `files` were being read, if it came from the loader."""

    def undo(self, step: StepState) -> Findings:
        """Is called when a value that is not finite has skipped the step or stopped the run."""

    def before_saving(self, step: StepState) -> Findings:
        """Is called on the rank that saves a checkpoint, also between steps."""
