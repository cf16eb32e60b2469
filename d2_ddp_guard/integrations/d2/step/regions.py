"""Checks the anchors and proposals that a model makes in each step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator, RotatedAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.rrpn import RRPN
from detectron2.structures import Boxes, Instances

from d2_ddp_guard.core import YACS, Finding, Terms, not_checked
from d2_ddp_guard.integrations.d2.loading.samples import batch_in
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.probes import Probes, read_back
from d2_ddp_guard.step.rules.regions import check_anchors, check_proposals
from d2_ddp_guard.step.state import StepState


def check_cell_anchors(model: torch.nn.Module, terms: Terms = YACS) -> list[Finding]:
    findings = []
    for name, generator in anchor_generators(model).items():
        cells = [each.float().cpu().numpy() for each in getattr(generator, "cell_anchors", ())]
        findings += check_anchors(name, cells, were_valid=False, terms=terms)
    return findings


def anchor_generators(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return _named(model, "anchor_generator", (DefaultAnchorGenerator, RotatedAnchorGenerator))


class AnchorCheck(Check):
    label = "anchors"

    def __init__(self, model: torch.nn.Module) -> None:
        self._generators = anchor_generators(model)

    def modules(self) -> Mapping[str, torch.nn.Module]:
        return self._generators

    def after_module(self, step: StepState, name: str, output: Any) -> Findings:
        if not isinstance(output, (list, tuple)) or not all(isinstance(level, Boxes) for level in output):
            return [not_checked("anchors", f"{name} does not return a list of Boxes")]
        were_valid = hasattr(self._generators[name], "cell_anchors") or step.number > 1
        check = partial(check_anchors, name, were_valid=were_valid, terms=step.run.adapter.terms)
        step.probes.add_boxes([level.tensor for level in output], check)
        return None


class ProposalCheck(Check):
    label = "proposals"

    def __init__(self, model: torch.nn.Module) -> None:
        self._generators = _named(model, "proposal_generator", (RPN,))

    def modules(self) -> Mapping[str, torch.nn.Module]:
        return self._generators

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> Findings:
        boxes = _proposal_boxes([sample["proposals"] for sample in batch_in(call) if "proposals" in sample])
        return _check_now("your mapper", boxes) if boxes else None

    def after_module(self, step: StepState, name: str, output: Any) -> Findings:
        boxes = _proposal_boxes(output[0] if isinstance(output, tuple) and output else output)
        if boxes is None:
            return [not_checked("proposals", f"{name} does not return Instances with proposal_boxes")]
        if type(self._generators[name]) not in (RPN, RRPN):
            return _check_now(name, boxes)
        step.probes.add_boxes(boxes, partial(check_proposals, name))
        return None


def _named(model: torch.nn.Module, ending: str, stock: tuple[type, ...]) -> dict[str, torch.nn.Module]:
    return {name: each for name, each in model.named_modules() if name.endswith(ending) or isinstance(each, stock)}


def _check_now(source: str, boxes: list[torch.Tensor]) -> list[Finding]:
    """ROIAlign reads out of bounds on such boxes, so those that stock code has not filtered cannot wait."""
    probes = Probes()
    probes.add_boxes(boxes, partial(check_proposals, source))
    return [finding for each in probes.take() for finding in each.judge(read_back([each.scalars])[0])]


def _proposal_boxes(proposals: Any) -> list[torch.Tensor] | None:
    if not isinstance(proposals, (list, tuple)) or not proposals:
        return None
    if not all(isinstance(each, Instances) and each.has("proposal_boxes") for each in proposals):
        return None
    return [each.proposal_boxes.tensor for each in proposals]
