"""Watches the anchors and proposals that a model makes in each step."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator, RotatedAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.rrpn import RRPN
from detectron2.structures import Boxes, Instances

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.engine.guard import Guard, only_for
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.rules.regions import check_anchors, check_proposals


def check_cell_anchors(model: torch.nn.Module) -> list[Finding]:
    findings = []
    for name, generator in _anchor_generators(model).items():
        cells = [each.float().cpu().numpy() for each in getattr(generator, "cell_anchors", ())]
        findings += check_anchors(name, cells, were_valid=False)
    return findings


def _anchor_generators(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    stock = (DefaultAnchorGenerator, RotatedAnchorGenerator)
    return {
        name: each
        for name, each in model.named_modules()
        if name.endswith("anchor_generator") or isinstance(each, stock)
    }


class RegionWatch:
    def __init__(self, guard: Guard, model: torch.nn.Module) -> None:
        self._guard = guard
        modules = dict(model.named_modules())
        self.anchor_generators = _anchor_generators(model)
        self._proposal_generators = {
            name: module
            for name, module in modules.items()
            if name.endswith("proposal_generator") or isinstance(module, RPN)
        }

    def hook_this_step(self) -> None:
        watched = (
            ("anchors", self.anchor_generators, self._on_anchors),
            ("proposals", self._proposal_generators, self._on_proposals),
        )
        for what, modules, method in watched:
            for name, module in modules.items():
                hook = partial(self._guard.check, what, method, name)
                self._guard.hook_this_step(module.register_forward_hook(only_for(module, hook)))

    def check_precomputed(self, arguments: tuple[Any, ...]) -> None:
        """A forward pre-hook, for proposals that come with the batch."""
        batch = arguments[0] if arguments and isinstance(arguments[0], (list, tuple)) else ()
        proposals = [sample["proposals"] for sample in batch if isinstance(sample, Mapping) and "proposals" in sample]
        if boxes := _proposal_boxes(proposals):
            self._check_now("your mapper", boxes)

    def _on_anchors(self, name: str, _inputs: Any, levels: Any) -> None:
        if not isinstance(levels, (list, tuple)) or not all(isinstance(level, Boxes) for level in levels):
            return self._cannot_read("anchors", name, "a list of Boxes")
        had_cells = hasattr(self.anchor_generators[name], "cell_anchors")
        check = partial(check_anchors, name, were_valid=had_cells or self._guard.job.progress.steps > 1)
        self._guard.probes.add_boxes([level.tensor for level in levels], check)

    def _on_proposals(self, name: str, _inputs: Any, output: Any) -> None:
        boxes = _proposal_boxes(output[0] if isinstance(output, tuple) and output else output)
        if boxes is None:
            self._cannot_read("proposals", name, "Instances with proposal_boxes")
        elif type(self._proposal_generators[name]) in (RPN, RRPN):
            self._guard.probes.add_boxes(boxes, partial(check_proposals, name))
        else:
            self._check_now(name, boxes)

    def _check_now(self, source: str, boxes: list[torch.Tensor]) -> None:
        """ROIAlign reads out of bounds on such boxes, so those that stock code has not filtered cannot wait."""
        probes = Probes()
        probes.add_boxes(boxes, partial(check_proposals, source))
        if findings := probes.read():
            self._guard.report(findings)

    def _cannot_read(self, what: str, name: str, expected: str) -> None:
        self._guard.job.report([not_checked(what, f"{name} does not return {expected}")], on_every_rank=True)


def _proposal_boxes(proposals: Any) -> list[torch.Tensor] | None:
    if not isinstance(proposals, (list, tuple)) or not proposals:
        return None
    if not all(isinstance(each, Instances) and each.has("proposal_boxes") for each in proposals):
        return None
    return [each.proposal_boxes.tensor for each in proposals]
