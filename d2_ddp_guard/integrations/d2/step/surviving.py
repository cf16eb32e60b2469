"""Carries a stock model through a forward pass whose predictions are not finite, so that its step can be skipped.

A rank that raised there would leave the others waiting for it in SyncBN or in backward.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from detectron2.modeling.proposal_generator import RPN

from d2_ddp_guard.core.patching import wrap_method
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.loading import crashes
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.state import RunState, StepState

_Mend = Callable[..., tuple[Any, ...]]


class Survival(Check):
    label = "skipping a step with bad predictions"

    def on_start(self, run: RunState) -> None:
        self._methods: list[tuple[Any, str, _Mend]] = []
        if run.settings.on_bad_step == "skip":
            model = run.model.module
            self._methods += [(each, "predict_proposals", _flat) for each in model.modules() if isinstance(each, RPN)]
            self._methods += [(owner, name, _small) for owner, name in private.cascade_box_makers(model)]

    def begin_step(self, step: StepState) -> None:
        for owner, name, mend in self._methods:
            wrap_method(owner, name, partial(self._call, step, mend), step.undo)

    def _call(self, step: StepState, mend: _Mend, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        try:
            return method(*given, **named)
        except (FloatingPointError, AssertionError) as error:
            causes = crashes.explain_step(error)
            if not causes or not step.run.settings.may_act_on(causes[0]):
                raise
            step.probes.owner = self
            step.probes.add_finding(causes[0])
            bound = inspect.signature(method).bind(*given, **named)
            return method(*mend(*bound.args), **bound.kwargs)


def _flat(anchors: Any, logits: list[torch.Tensor], deltas: list[torch.Tensor], sizes: Any) -> tuple[Any, ...]:
    """Predictions that propose the anchors themselves."""
    return anchors, [torch.zeros_like(each) for each in logits], [torch.zeros_like(each) for each in deltas], sizes


def _small(boxes: list[torch.Tensor], sizes: Any) -> tuple[Any, ...]:
    return [each.new_tensor([0, 0, 8, 8]).repeat(len(each), 1) for each in boxes], sizes
