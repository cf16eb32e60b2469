"""Screens each batch while it is still on the CPU, before the data preprocessor."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.structures import BaseDataElement

from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.data.rules.boxes import BOX_OUTSIDE_IMAGE, GEOMETRY_RULES
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.mm.rules import BATCH_WORDING
from d2_ddp_guard.step.ground_truth import GroundTruth, on_host
from d2_ddp_guard.step.plain.adapter import record_truths
from d2_ddp_guard.step.policy import SamplePolicy
from d2_ddp_guard.step.pool import Pool
from d2_ddp_guard.step.rules.targets import check_pooled_format
from d2_ddp_guard.step.samples import check_truth, rows_without

_FORMATS = {4: "xyxy", 5: "cxcywha"}


class BatchScreen:
    def __init__(self, guard: Guard, head: Head | None, settled: frozenset[str] | None) -> None:
        """`settled` holds the rules that the pre-flight has reported. It is None if that could not judge the data."""
        self._guard, self._head = guard, head
        self._triage = SamplePolicy(guard, BATCH_WORDING)
        self._pool = Pool()
        # Stock pipelines, such as CenterNet's, leave boxes outside the image on purpose.
        self._silent = (GEOMETRY_RULES & (settled or frozenset())) | {BOX_OUTSIDE_IMAGE.id}
        if settled is not None:
            self._pool.close()

    def __call__(self, batch: Any) -> None:
        """A sample that loses objects is replaced in the batch's list. The sample itself is never changed."""
        samples = batch.get("data_samples") if isinstance(batch, Mapping) else None
        if not isinstance(samples, list) or not all(map(_has_objects, samples)):
            why = 'the batch has no "data_samples" list with gt_instances'
            self._guard.job.report([not_checked("ground truth", why)], on_every_rank=True)
            return
        images = batch.get("inputs")
        if not isinstance(images, (list, torch.Tensor)) or len(images) != len(samples):
            images = [None] * len(samples)
        truths = on_host([read_sample(sample, image) for sample, image in zip(samples, images, strict=True)])
        record_truths(self._guard, truths)
        table = self._pool.add(truths)
        if table is not None and (finding := check_pooled_format(table, in_pixels=False)):
            self._pool.close()
            self._silent |= GEOMETRY_RULES
            self._triage.report([finding])
        for index, truth in enumerate(truths):
            faults = check_truth(truth, self._head, "a sample from the pipeline")
            faults = [fault for fault in faults if fault.finding.rule not in self._silent]
            # Most assigners pass over an empty box, so it is reported and left in.
            if unsafe := self._triage.judge(faults, len(truth.boxes), familiar=False):
                keep = rows_without(unsafe)
                samples[index] = samples[index].new()
                samples[index].gt_instances = samples[index].gt_instances[torch.from_numpy(keep)]
                self._guard.truths[index] = truth.only(keep)


def _has_objects(sample: Any) -> bool:
    return isinstance(sample, BaseDataElement) and "gt_instances" in sample


def read_sample(sample: Any, image: Any) -> GroundTruth:
    objects = sample.gt_instances
    boxes = objects.get("bboxes")
    boxes = getattr(boxes, "tensor", boxes)
    box_format = None if boxes is None else _FORMATS.get(boxes.shape[-1])
    if box_format is None:  # masks alone, or quadrilaterals: the labels are still checked
        boxes, box_format = torch.zeros(len(objects), 4), "unknown"
    size = image.shape[-2:] if isinstance(image, torch.Tensor) else None
    identity = sample.get("img_path"), sample.get("img_id")
    return GroundTruth(boxes, objects.get("labels"), box_format, size, *identity, image=image)
