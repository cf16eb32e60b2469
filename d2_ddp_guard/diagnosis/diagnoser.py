"""The guard's part in an inquest: it diagnoses the failed step, and writes the incident."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.diagnosis.causes import Diagnosis, Trend, blames_the_rate, with_cause
from d2_ddp_guard.diagnosis.incident.writing import write_incident
from d2_ddp_guard.diagnosis.rerun import Rerunner
from d2_ddp_guard.diagnosis.search import diagnose
from d2_ddp_guard.step.rules.losses import is_about_non_finite_values
from d2_ddp_guard.step.samples import check_truth
from d2_ddp_guard.step.state import Scene

if TYPE_CHECKING:
    from d2_ddp_guard.engine.guard import Guard

SECONDS = 15.0


class Diagnoser:
    def __init__(self, guard: "Guard") -> None:
        self.seconds = SECONDS
        self.found = Diagnosis()
        self._guard = guard

    def can_diagnose(self, errors: list[Finding]) -> bool:
        return is_about_non_finite_values(errors[0]) and bool(self._scene().forwards)

    def diagnose(self, errors: list[Finding]) -> tuple[list[Finding], bool]:
        try:
            self.undo(errors)
            return [self._explain(errors[0]), *errors[1:]], self.found.fails_again
        except Exception as error:
            return _with_evidence(errors, f"the diagnosis itself failed: {type(error).__name__}: {error}"), False

    def record(self, errors: list[Finding]) -> list[Finding]:
        try:
            at_fault = {} if blames_the_rate(errors[0]) else self.found.at_fault
            return write_incident(self._guard, self._scene(), errors, at_fault)
        except Exception as error:
            return _with_evidence(errors, f"no incident could be written: {error}")

    def undo(self, errors: list[Finding]) -> None:
        self._guard.unhook()
        if errors and is_about_non_finite_values(errors[0]):
            with suppress(RuntimeError):  # the device may be lost
                self._guard.watch.buffers.restore()

    def bench(self) -> Rerunner:
        watch, deadline = self._guard.watch, time.monotonic() + self.seconds
        return Rerunner(watch.module, self._guard.adapter, self._scene().iteration or 0, deadline, watch.moves_inputs)

    def _scene(self) -> Scene:
        return self._guard.updates.scene_of_error or self._guard.scene()

    def _explain(self, finding: Finding) -> Finding:
        guard, scene = self._guard, self._scene()
        found = self.found = diagnose(self.bench(), scene.forwards)
        for image in found.guilty or ():
            # An image's only object always matters to it, so that one is at fault only if its box is.
            truths = scene.truths[image : image + 1]
            if found.guilty and all(len(each.boxes) == 1 and not check_truth(each, None, "") for each in truths):
                found.guilty[image] = []
        if found.fails_again and finding.rank is None:
            finding = replace(finding, rank=guard.job.ranks.rank, examples=scene.images)
        if scene.forwards[found.forward].was_edited():
            found.remark = "the model edits its input in place, so the step was run again on the edited batch"
            if found.origin and found.origin.module is None:
                found.origin, found.guilty, found.fails_again = None, None, False
        history = guard.history
        trend = Trend.before(scene.iteration, history.steps, history.first_loss, history.first_weight_norm)
        explained = with_cause(finding, found, trend, list(_culprits(found, scene)), guard.adapter.rate_key)
        if explained.rule in (*guard.settings.ignore, *guard.settings.warn):
            explained = replace(explained, rule=finding.rule)
        return guard.job.reporter.reword(explained)


def _with_evidence(errors: list[Finding], line: str) -> list[Finding]:
    return [replace(errors[0], evidence=[*errors[0].evidence, line[:300]]), *errors[1:]]


def _culprits(found: Diagnosis, scene: Scene) -> Iterator[dict[str, Any]]:
    for image, rows in (found.guilty or {}).items():
        named = {key: value for each in scene.images[image : image + 1] for key, value in each.items()}
        named = named if any(value is not None for value in named.values()) else {"image_in_batch": image}
        truth = scene.truths[image] if image < len(scene.truths) else None
        if not rows:
            yield named
        for row in rows:
            facts: dict[str, Any] = {"object": row}
            if truth and row < len(truth.boxes):
                facts["bbox"] = np.round(truth.boxes[row], 2)
                facts["image_size"] = None if truth.image_size is None else list(truth.image_size)[::-1]
                facts["category_id"] = None if truth.labels is None else truth.labels[row]
            yield {**named, **facts}
