"""Interprets MMDetection's batches and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmengine.structures import BaseDataElement

from d2_ddp_guard.core import NotChecked, not_checked
from d2_ddp_guard.data import Head, Mask
from d2_ddp_guard.data.rules.boxes import BOX_OUTSIDE_IMAGE, GEOMETRY_RULES
from d2_ddp_guard.integrations.mm import datasets
from d2_ddp_guard.integrations.mm.rules import BATCH_TERMS
from d2_ddp_guard.step.adapter import Adapter, ReplayInfo, TargetRules
from d2_ddp_guard.step.batch_readers import FORMAT_BY_WIDTH, read_mmdetection
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.checks.formats import FormatCheck
from d2_ddp_guard.step.ground_truth import GroundTruth, on_host
from d2_ddp_guard.step.plain.mm_heads import has_stock_loss


class MMDetectionAdapter(Adapter):
    """Reads each batch before the data preprocessor, since the forward's arguments are already on the device."""

    name, terms, screens_forward = "mmdet", BATCH_TERMS, False

    def __init__(self, runner: Any, head: Head | None, settled: frozenset[str] | None) -> None:
        """Takes in `settled` the rules that the pre-flight has reported, or None if it could not judge the data."""
        self.has_checked_the_dataset = settled is not None
        self._runner, self._is_settled = runner, settled is not None
        # Stock pipelines, such as CenterNet's, leave boxes outside the image on purpose.
        silent = (GEOMETRY_RULES & (settled or frozenset())) | {BOX_OUTSIDE_IMAGE.id}
        # Most assigners pass over an empty box, so it is reported and left in.
        self._rules = TargetRules(head, needs_area=False, silent=silent, sample_name="a sample from the pipeline")

    def target_rules(self) -> TargetRules:
        return self._rules

    def ground_truth(self, call: Call) -> list[GroundTruth]:
        batch = call.arguments[0] if call.arguments else call.keywords
        samples: Any = batch.get("data_samples") if isinstance(batch, Mapping) else None
        are_elements = isinstance(samples, list) and all(isinstance(each, BaseDataElement) for each in samples)
        if not (are_elements and all("gt_instances" in each for each in samples)):
            raise NotChecked(not_checked("ground truth", 'the batch has no "data_samples" list with gt_instances'))
        images = batch.get("inputs")
        if not isinstance(images, (list, torch.Tensor)) or len(images) != len(samples):
            images = [None] * len(samples)
        return on_host([_read_sample(sample, image) for sample, image in zip(samples, images, strict=True)])

    def drop_objects(self, call: Call, keep: Mapping[int, Mask]) -> Call | None:
        """Replaces samples in the batch's own list, which the loop holds. The samples themselves are never changed."""
        if not has_stock_loss(getattr(self._runner.model, "module", self._runner.model)):
            return None
        samples = (call.arguments[0] if call.arguments else call.keywords)["data_samples"]
        for at, rows in keep.items():
            samples[at] = samples[at].new()
            samples[at].gt_instances = samples[at].gt_instances[torch.from_numpy(rows)]
        return call

    def losses(self, output: Any) -> Mapping[str, Any]:
        """Returns the entries that `parse_losses` sums. The others, such as "acc", are only logged, and may be NaN."""
        entries = output if isinstance(output, Mapping) else {}
        return {name: each for name, each in entries.items() if "loss" in str(name)}

    def checks(self) -> Sequence[Check]:
        return [] if self._is_settled else [FormatCheck()]

    def replay_info(self) -> ReplayInfo:
        cfg, source = self._runner.cfg, next(datasets.sources_in(self._runner.train_dataloader.dataset, ""))
        flags, names = ("--config-file", cfg.filename or "YOUR_CONFIG.py"), datasets.names_in(source.dataset) or ()
        return ReplayInfo(cfg.to_dict(), flags, tuple(names), is_bgr=True)  # as OpenCV reads images


def _read_sample(sample: Any, image: Any) -> GroundTruth:
    truth = replace(read_mmdetection(sample, image), image_id=sample.get("img_id"))
    if truth.boxes is not None and truth.boxes.shape[-1] in FORMAT_BY_WIDTH:
        return truth
    # It has masks alone, or quadrilaterals. The labels are still checked.
    return replace(truth, boxes=torch.zeros(len(sample.gt_instances), 4), box_format="unknown")
