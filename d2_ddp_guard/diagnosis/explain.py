"""Runs a failed step again, and puts what that shows into its finding."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from d2_ddp_guard.core import Finding
from d2_ddp_guard.diagnosis.causes import Diagnosis, Trend, with_cause
from d2_ddp_guard.diagnosis.rerun import Rerunner
from d2_ddp_guard.diagnosis.search import diagnose
from d2_ddp_guard.step.ground_truth import check_truth
from d2_ddp_guard.step.state import StepState


def explain(finding: Finding, step: StepState, rerunner: Rerunner) -> tuple[Finding, Diagnosis]:
    run, found = step.run, diagnose(rerunner, step.forwards)
    for image in found.guilty or ():
        # An image's only object always matters to it, so that one is at fault only if its box is.
        truths = step.truths[image : image + 1]
        if found.guilty and all(len(each.boxes) == 1 and not check_truth(each, None, "") for each in truths):
            found.guilty[image] = []
    if found.fails_again and finding.rank is None:
        finding = replace(finding, rank=run.comm.rank, examples=step.images)
    if step.forwards[found.forward].was_edited():
        found.remark = "the model edits its input in place, so the step was run again on the edited batch"
        if found.origin and found.origin.module is None:
            found.origin, found.guilty, found.fails_again = None, None, None
    trend = Trend.before(step.iteration, run.history.steps, run.history.first_loss, run.history.first_weight_norm)
    explained = with_cause(finding, found, trend, list(_culprits(found, step)), run.adapter.terms)
    if explained.rule in (*run.settings.ignore, *run.settings.warn):
        explained = replace(explained, rule=finding.rule)
    return explained, found


def _culprits(found: Diagnosis, step: StepState) -> Iterator[dict[str, Any]]:
    for image, rows in (found.guilty or {}).items():
        named = {key: value for each in step.images[image : image + 1] for key, value in each.items()}
        named = named if any(value is not None for value in named.values()) else {"image_in_batch": image}
        truth = step.truths[image] if image < len(step.truths) else None
        if not rows:
            yield named
        for row in rows:
            facts: dict[str, Any] = {"object": row}
            if truth and row < len(truth.boxes):
                facts["bbox"] = np.round(truth.boxes[row], 2)
                facts["image_size"] = None if truth.image_size is None else list(truth.image_size)[::-1]
                facts[step.run.adapter.terms.class_key] = None if truth.labels is None else truth.labels[row]
            yield {**named, **facts}
