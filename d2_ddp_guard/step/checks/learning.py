"""Finds mistakes that keep a run from learning, and that show without reading anything from a device."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.optim import Optimizer

from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.rules import learning as rules
from d2_ddp_guard.step.state import StepState

_MOST_NODES = 2000
_REARRANGING = ("View", "Reshape", "UnsafeView", "Permute", "Transpose", "Squeeze", "Unsqueeze", "Clone", "ToCopy")
# Chains of autograd nodes, from a loss back to the activation that it repeats, with the names for the message.
_REPEATS = {
    ("NllLoss", "LogSoftmax", "Softmax"): ("softmax", "cross_entropy"),
    ("NllLoss2D", "LogSoftmax", "Softmax"): ("softmax", "cross_entropy"),
    ("BinaryCrossEntropyWithLogits", "Sigmoid"): ("sigmoid", "binary_cross_entropy_with_logits"),
}

# The fraction of the peak rate that counts as collapsed. Four tenfold decays are still an ordinary schedule.
_COLLAPSED = 2e-6
_FEWEST_IDLE_STEPS, _STEPS_WATCHED, _STEPS_BETWEEN_LOOKS = 50, 5000, 5


class ActivationCheck(Check):
    """Searches the first step's autograd graph for a softmax or sigmoid whose loss applies that function again."""

    label = "the input of the loss"

    def probe(self, step: StepState) -> None:
        nodes, step.loss_nodes = step.loss_nodes, []
        seen, self.skip_until_step = set(nodes), math.inf if step.number > 1 else 0
        for node in nodes:  # breadth first, since a loss is near the end of its graph
            for chain, words in _REPEATS.items():
                if _kind(node) == chain[0] and tuple(islice(_way_back(node), len(chain))) == chain:
                    step.run.deferred_findings.append(rules.activation_twice(*words))
                    return
            if len(nodes) < _MOST_NODES:
                earlier = {each for each, _ in node.next_functions if each is not None} - seen
                seen |= earlier
                nodes += earlier


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _way_back(node: Any) -> Iterator[str]:
    """Yields the operations from `node` backwards along each first input, skipping views, copies and casts."""
    while node is not None:
        if _kind(node) not in _REARRANGING:
            yield _kind(node)
        node = node.next_functions[0][0] if node.next_functions else None


class RateCheck(Check):
    """Warns if the learning rate has collapsed to almost zero, and training goes on.

    Many schedules end near zero, so it warns only once the run has continued for as many steps again.
    """

    label = "the learning rate"

    def __init__(self) -> None:
        self._peak, self._fell_in, self._looked_in = 0.0, 0, 0

    def begin_step(self, step: StepState) -> None:
        if self._looked_in:
            self.skip_until_step, self._looked_in = self._looked_in + _STEPS_BETWEEN_LOOKS, 0

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        self._looked_in = step.number
        rates = [group.get("lr") for group in optimizer.param_groups]
        numbers = [rate for rate in rates if isinstance(rate, (int, float))]
        # A resumed run has spent steps that are not counted here.
        is_resumed = (step.run.history.first_iteration or 0) > 1
        if len(numbers) < len(rates) or is_resumed or step.number > _STEPS_WATCHED:
            self.skip_until_step = math.inf
            return
        rate = max(numbers)
        self._peak = 0.0 if step.run.in_range_test else max(self._peak, rate)
        if rate > _COLLAPSED * self._peak:  # of any of the model's optimizers
            self._fell_in = 0
        elif rate and not self._fell_in:  # a rate that drops straight to 0 is intended
            self._fell_in = step.number
        elif self._fell_in and step.number - self._fell_in >= max(self._fell_in, _FEWEST_IDLE_STEPS):
            self.skip_until_step = math.inf
            step.run.deferred_findings.append(rules.rate_collapsed(self._peak, rate, self._fell_in, step.number))
