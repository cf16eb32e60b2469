"""The labels that reach a set criterion inside a model, which may have renumbered them on the way."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import Head
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.ground_truth import GroundTruth, check_truth
from d2_ddp_guard.step.plain.detectors import head_of_criterion
from d2_ddp_guard.step.plain.forms import labels_in
from d2_ddp_guard.step.state import StepState
from d2_ddp_guard.step.twins import Twins, Values, parts_of, read


class CriterionLabels(Check):
    """Unless they have so far been the batch's own, they are read at once, before they can fail a kernel."""

    label = "the labels of a criterion"

    def __init__(self, model: torch.nn.Module, key_for: Callable[[int], str | None] = lambda _: None) -> None:
        """`key_for` gives the config key that has this count."""
        self._criteria = {name: each for name, each in model.named_modules() if name and head_of_criterion(each)}
        self._key_for, self._twins = key_for, Twins()

    def modules(self) -> Mapping[str, torch.nn.Module]:
        return self._criteria

    def before_module(self, step: StepState, name: str, call: Call) -> Findings:
        head = head_of_criterion(self._criteria[name], f"{name}.num_classes")
        labels = next(filter(None, map(labels_in, [*call.arguments, *call.keywords.values()])), None)
        if not (head and labels):
            return None
        if labels[0].is_cuda:
            known = (truth.labels for truth in step.truths[-len(labels) :] if truth.labels is not None)
            self._twins.offer(map(torch.from_numpy, known))
        judge = partial(self._judge, step, name, head, labels)
        findings = judge(self._twins.fetch(labels))
        if (guess := self._twins.take_guess()) and not findings:
            step.probes.add_guess(guess, judge)
        return judge(read(labels)) if guess and findings else findings

    def _judge(
        self, step: StepState, name: str, head: Head, labels: list[torch.Tensor], values: Values
    ) -> list[Finding]:
        if all(0 <= each < head.count for each in values.tolist()):
            return []
        head, terms = replace(head, key=self._key_for(head.count) or head.key), step.run.adapter.terms
        images = step.images[-len(labels) :] if len(step.images) >= len(labels) else [{}] * len(labels)
        for own, image in zip(parts_of(values, labels), images, strict=True):
            truth = GroundTruth(np.zeros((len(own), 4)), own.astype(float), "unknown", **image)
            if faults := check_truth(truth, head, f"an image's targets for {name}", terms):
                examples = [
                    {key: each for key, each in one.items() if key != "bbox"} for one in faults[0].finding.examples
                ]
                return [replace(faults[0].finding, examples=examples)]
        return []
