"""Finds training that starts from random weights by mistake, in scripts where no config names a checkpoint."""

import math
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.step import loading
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.rules import learning as rules
from d2_ddp_guard.step.rules.loading import Stamps, renamings_in_words
from d2_ddp_guard.step.state import StepState

_empty_loads: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[Stamps, Finding]]" = weakref.WeakKeyDictionary()


def note_empty_load(module: torch.nn.Module, stored: Mapping[str, Any]) -> None:
    """Records a `load_state_dict` call in which no key of `stored` matched `module`, for `EmptyLoadCheck`.

    It is recorded only if one renaming of the keys would have loaded most of the module.
    """
    load = loading.compare_as_named(stored, module)
    changes = load.renamings(load.missing, "")
    if not load.loaded and len(changes) == 1 and 2 * sum(map(len, changes.values())) > len(load.built):
        words = renamings_in_words(changes)
        finding = rules.lenient_load_matched_nothing(type(module).__name__, len(stored), words, list(stored))
        _empty_loads[module] = load.built, finding


class EmptyLoadCheck(Check):
    """Warns in the first step of a module into which `load_state_dict(strict=False)` loaded nothing.

    A script may try one key naming after another, so the module's weights must be unchanged since that load.
    """

    label = "what load_state_dict has loaded"

    def begin_step(self, step: StepState) -> None:
        self.skip_until_step = math.inf
        # Where a config names the file, the pre-flight has compared it with the model.
        if step.number != 1 or not _empty_loads or step.run.adapter.terms.settings_in != "keywords":
            return
        for module in step.run.model.outer.modules():
            noted = _empty_loads.pop(module, None)
            if noted and loading.compare_as_named({}, module).built == noted[0]:
                step.run.deferred_findings.append(noted[1])


class FrozenStemCheck(Check):
    """Warns if the first layers of a torchvision detector are frozen with their random initial weights.

    Any training moves a norm layer's scale and shift away from exactly 1 and 0, so those values show it was never
    trained.
    """

    label = "the frozen layers"

    def probe(self, step: StepState) -> None:
        model: Any = step.run.model.module
        self.skip_until_step = math.inf
        if step.number != 1 or not _is_torchvisions_detector(model):
            return
        layers = [each for each in model.backbone.named_modules(prefix="backbone") if _has_weight(each[1])]
        if len(layers) < 2:
            return
        (first, convolution), (second, norm) = layers[:2]
        is_stem = isinstance(convolution, torch.nn.Conv2d) and "Norm" in type(norm).__name__
        if is_stem and norm.bias is not None and not (convolution.weight.requires_grad or norm.weight.requires_grad):
            has_moved = (norm.weight != 1).any() | norm.bias.any()
            step.probes.add([has_moved.float()], partial(self._judge, step, first, second))

    def _judge(self, step: StepState, convolution: str, norm: str, has_moved: list[float]) -> list[Finding]:
        if not has_moved[0]:
            step.run.deferred_findings.append(rules.frozen_as_initialised(convolution, norm))
        return []


def _is_torchvisions_detector(model: torch.nn.Module) -> bool:
    homes = (each.__module__ for each in type(model).__mro__)
    return hasattr(model, "backbone") and any(each.startswith("torchvision.models.detection.") for each in homes)


def _has_weight(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), torch.Tensor)
