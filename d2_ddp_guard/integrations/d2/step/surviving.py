"""Carries a stock model through a forward pass whose predictions are not finite, so that its step can be skipped.

A rank that raised there would leave the others waiting for it in SyncBN or in backward.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from detectron2.modeling.proposal_generator import RPN

from d2_ddp_guard.core.patching import wrap_method
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.loading import crashes


class Survival:
    def __init__(self, guard: Guard, model: torch.nn.Module) -> None:
        self._guard = guard
        self._methods: list[tuple[Any, str, Callable[..., tuple[Any, ...]]]] = []
        self._methods += [(each, "predict_proposals", _flat) for each in model.modules() if isinstance(each, RPN)]
        self._methods += [(owner, name, _small) for owner, name in private.cascade_box_makers(model)]
        self._undo = ExitStack()

    def hook_this_step(self) -> None:
        for owner, name, mend in self._methods:
            wrap_method(owner, name, partial(self._call, mend), self._undo)
        self._guard.hook_this_step(self)

    def remove(self) -> None:
        self._undo.close()

    def _call(self, mend: Callable[..., tuple[Any, ...]], method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        try:
            return method(*given, **named)
        except (FloatingPointError, AssertionError) as error:
            causes = crashes.explain_step(error)
            if not causes or not self._guard.settings.may_act_on(causes[0]):
                raise
            self._guard.probes.add_finding(causes[0])
            bound = inspect.signature(method).bind(*given, **named)
            return method(*mend(*bound.args), **bound.kwargs)


def _flat(anchors: Any, logits: list[torch.Tensor], deltas: list[torch.Tensor], sizes: Any) -> tuple[Any, ...]:
    """Predictions that propose the anchors themselves."""
    return anchors, [torch.zeros_like(each) for each in logits], [torch.zeros_like(each) for each in deltas], sizes


def _small(boxes: list[torch.Tensor], sizes: Any) -> tuple[Any, ...]:
    return [each.new_tensor([0, 0, 8, 8]).repeat(len(each), 1) for each in boxes], sizes
