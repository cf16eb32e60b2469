"""Records what a diagnosis needs: each forward's batch, the learning rate and the norm of the initial weights."""

import math

import torch

from d2_ddp_guard.step.calls import Call, Forward
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.checks.gradients import norms_by_kind
from d2_ddp_guard.step.state import MOST_FORWARDS, StepState


class BatchRecord(Check):
    """Keeps the arguments and random state of a step's first forward passes, so that they can be run again.

    Once the step has passed, only the sizes of its batch are kept.
    """

    label = "the batch for a replay"

    def before_forward(self, step: StepState, call: Call) -> None:
        if len(step.forwards) < MOST_FORWARDS:
            first_image = len(step.truths) if step.run.adapter.screens_forward else 0
            step.forwards.append(Forward.of(call, step.run.model.device, first_image))

    def probe(self, step: StepState) -> None:
        if (step.forwards or step.truths) and not step.fault:
            step.run.passed.note(step.number, step.batch())


class FirstWeightsRecord(Check):
    """Records the norm of the initial weights in the run's history."""

    label = "the first weights"

    def begin_step(self, step: StepState) -> None:
        if step.number > 1:  # not sooner, since the first step may be cancelled and begun again
            self.skip_until_step = math.inf
        else:
            real = (each for each in step.run.model.parameters if not torch.nn.parameter.is_lazy(each))
            weights = [each.detach() for each in real if each.is_floating_point() and not each.is_meta]
            step.probes.add(norms_by_kind(weights), step.run.history.add_first_weights)


class RateRecord(Check):
    """Records each step's learning rate in the run's history, and follows a range test."""

    label = "the record of the learning rate"
    _has_seen_an_update = False

    def before_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> None:
        rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
        record = step.run.history.current
        if isinstance(rate, (int, float)) and record.learning_rate is None:
            record.learning_rate = float(rate)
            if not self._has_seen_an_update:
                self._has_seen_an_update = True
                step.run.history.adapted_weights = _adapted_weights(optimizer)
            if rate < step.run.ramp.latest and step.run.in_range_test:
                # The range test's losses would make the next fault look like divergence.
                step.run.history.forget_earlier_steps()
            step.run.ramp.note(record.learning_rate, step.run.rounds)


def _adapted_weights(optimizer: torch.optim.Optimizer) -> int:
    """Counts the weights whose gradients `optimizer` divides by their size, for which it needs an epsilon."""
    weights = (each for group in optimizer.param_groups if "eps" in group for each in group["params"])
    return sum(each.numel() for each in weights if not torch.nn.parameter.is_lazy(each))
