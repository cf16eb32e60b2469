"""Compares the optimizer's real learning rate with the number of images that each update is made from."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data.rules.config import check_learning_rate
from d2_ddp_guard.integrations.d2.config import terms_for_rate
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.state import StepState


class ZooRateCheck(Check):
    """Warns if SGD keeps the model zoo's rate with far fewer images than the zoo's 16 for each update.

    The config cannot tell, since a script may accumulate batches, or build its own loader or optimizer. So this counts
    the images between the first update and the second. Those before the first do not count: a loop that tests
    `iteration % 8 == 0` makes that one from a single batch.
    """

    label = "the learning rate for this batch size"
    ballot_width = 1
    ignores_empty_tallies = True

    def __init__(self, cfg: Any) -> None:
        self._cfg = cfg
        self._images = 0
        self._updated: set[int] = set()
        self._rate = 0.0
        self._is_suspect = False

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> None:
        if self._updated and torch.is_grad_enabled():
            self._images += len(truths)

    def before_update(self, step: StepState, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._updated:
            self._updated.add(id(optimizer))
            return
        self.skip_until_step = math.inf
        is_resumed = (step.run.history.first_iteration or 0) > 1
        if isinstance(optimizer, torch.optim.SGD) and not is_resumed:
            self._rate = _base_rate(optimizer)
            self._is_suspect = bool(self._judge(step, self._images))

    def ballot(self, step: StepState) -> list[int]:
        return [self._is_suspect]

    def settle(self, step: StepState, tally: list[int]) -> Findings:
        """Adds up the ranks' images, which is needed only if one rank's alone are too few."""
        self._is_suspect = False
        comm = step.run.comm
        # Ranks that do not vote with this one may still average their gradients with it.
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        return comm.gather_broadcast(
            self._images, lambda told: self._judge(step, sum(told.values()) * ranks // comm.size)
        )

    def _judge(self, step: StepState, images: int) -> list[Finding]:
        terms = terms_for_rate(self._cfg, step.run.adapter.terms, self._rate)
        return list(check_learning_rate(type(step.run.model.module).__name__, self._rate, images, terms))


def _base_rate(optimizer: torch.optim.Optimizer) -> float:
    """Returns the rate of most of the weights, before the warm-up or any other schedule scales it."""
    weights = Counter[float]()
    for group in optimizer.param_groups:
        rate = group.get("initial_lr", group["lr"])
        if isinstance(rate, (int, float)):  # a tensor would have to be read from its device
            weights[rate] += sum(each.numel() for each in group["params"])
    return max(weights, key=weights.__getitem__, default=0.0)
