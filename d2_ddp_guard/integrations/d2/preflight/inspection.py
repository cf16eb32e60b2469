"""The checks that need a config or a model. Training and `d2-guard check` both run these."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher

from d2_ddp_guard.core import Finding, errors_in
from d2_ddp_guard.data import XYWHA, Fault, Floats, Mask, Requirements, Table
from d2_ddp_guard.data.checks import DatasetReport, counts_in_words, examine_training_data
from d2_ddp_guard.data.probing import Probing
from d2_ddp_guard.data.rules.anchor_fit import Anchors, best_overlaps, check_fit
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, BOX_DEGENERATE, GEOMETRY_RULES
from d2_ddp_guard.data.rules.classes import NUM_CLASSES_TOO_LARGE
from d2_ddp_guard.data.summary import DatasetSummary, Observations, joined
from d2_ddp_guard.pytorch.randomness import random_state_kept
from d2_ddp_guard.stored.data import DataRecord, data_path, starting_now, write_data

_WARNINGS_A_MAPPER_MAY_MEND = (NUM_CLASSES_TOO_LARGE.id, BBOX_MODE_MISMATCH.id, BOX_DEGENERATE.id)

_MOST_OBJECTS = 4000
# Those that need no pixels to choose their transform, and those that move no box.
_RESIZING = (T.ResizeShortestEdge, T.Resize, T.RandomCrop)
_KEEPING_SIZES = (T.RandomFlip, T.RandomBrightness, T.RandomContrast, T.RandomSaturation, T.RandomLighting)


@dataclass
class Inspection(DatasetReport):
    settled: set[str] = field(default_factory=set)
    """Rules that were reported or dismissed, and that the mapper need not raise again."""
    observed: Observations = field(default_factory=Observations)

    def add_training_data(
        self,
        tables: Sequence[Table],
        requirements: Requirements,
        probing: Probing | None,
        comes_through: Callable[[Fault], bool | None] = lambda _: True,
    ) -> None:
        """`comes_through` says whether a fault survives the mapper: True, False, or None if it cannot tell."""
        examined = examine_training_data(tables, requirements, probing)
        self.summary = examined.summary
        self.not_checked += examined.not_checked
        self.observed.tables = tables
        self.observed.model_classes = requirements.head.count if requirements.head else None
        for fault in examined.faults:
            finding = fault.finding
            self.settled.add(finding.rule)
            if finding.rule in (BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id):
                self.settled |= GEOMETRY_RULES
            needs_proof = finding.severity == "error" or finding.rule in _WARNINGS_A_MAPPER_MAY_MEND
            answer = comes_through(fault) if needs_proof and (fault.rows.any() or fault.images) else True
            if answer is not False:
                self.findings.append(finding if answer else unconfirmed(finding, "mapper"))
                self.observed.faults.append(fault)

    def add_anchor_fit(self, model: torch.nn.Module, mapper: Any, tables: Sequence[Table]) -> None:
        has_anchors = any(hasattr(module, "anchor_generator") for module in model.modules())
        if not has_anchors or not any(map(len, tables)):
            return
        self.observed.anchors = _upright_anchors_in(model)
        unsound = errors_in(self.findings) or self.settled & {BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id}
        fit = "other faults come first" if unsound else _check_anchor_fit(model, mapper, tables, self.observed)
        if isinstance(fit, str):
            self.not_checked.append(f"how the anchors fit the objects: {fit}")
        else:
            self.findings += fit

    def add_test_set(self, table: Table, findings: Sequence[Finding], not_checked: Sequence[str]) -> None:
        self.findings += findings
        self.not_checked += not_checked
        self.observed.test_sets.append((table, findings))

    def summarise(self) -> DatasetSummary:
        return self.observed.summarise(counts_in_words(self.summary) if self.summary else [], self.not_checked)


class DataFile:
    """Keeps guard/data.json for `d2-guard report`. Only the report needs it, so no failure here reaches training."""

    def __init__(self, output_dir: Path | None, ranks: int) -> None:
        """Writes at once: from here on, what the logs already hold is an earlier run's."""
        self._output_dir = output_dir
        self._record: DataRecord[DatasetSummary] | None = None
        if output_dir is not None:
            with _only_logged(output_dir):
                self._record = DataRecord(starting_now(output_dir, ranks))
                write_data(output_dir, self._record)

    def add(self, inspection: Inspection) -> None:
        """One of the training set replaces the summary, and one of the test sets adds to it."""
        if self._output_dir is None or self._record is None:
            return
        with _only_logged(self._output_dir):
            summary = inspection.summarise()
            self._record.summary = summary if inspection.summary else joined(self._record.summary, summary)
            write_data(self._output_dir, self._record)


@contextmanager
def _only_logged(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.getLogger("detectron2.guard").info(f"Could not write {data_path(output_dir)} for the report: {error!r}")


def unconfirmed(finding: Finding, part: str) -> Finding:
    doubt = f"your own {part} may correct this; the guard could not tell from its output"
    return replace(finding, severity="note", evidence=[*finding.evidence, doubt])


def _check_anchor_fit(
    model: torch.nn.Module, mapper: Any, tables: Sequence[Table], observed: Observations
) -> list[Finding] | str:
    """With the model's own anchors, resize and matcher. Findings, or why the fit cannot be measured.

    What is measured goes into `observed`.
    """
    owners = _owners_in(model)
    if len(owners) != 1:
        return "the model does not match upright anchors by IoU"
    augmentations = mapper.augmentations.augs if type(mapper) is DatasetMapper else None
    if augmentations is None or not all(type(each) in _RESIZING + _KEEPING_SIZES for each in augmentations):
        return "the guard cannot tell how this mapper resizes"
    resizing = [each for each in augmentations if isinstance(each, _RESIZING)]
    step = 1 + sum(map(len, tables)) // _MOST_OBJECTS
    with random_state_kept():
        np.random.seed(0)
        boxes = np.concatenate([_at_training_size(table, step, resizing) for table in tables])
    if not len(boxes):
        return "no object has a sound box in an image of known size"

    generator, matcher = owners[0].anchor_generator, copy.copy(owners[0].anchor_matcher)
    matcher.allow_low_quality_matches = False

    def is_background(overlaps: Floats) -> Mask:
        return np.asarray(matcher(torch.from_numpy(overlaps)[None])[1] == 0)

    def make(sizes: list[list[int]], ratios: list[float]) -> Anchors:
        grid = {"strides": generator.strides, "offset": generator.offset}
        return _anchors_of(DefaultAnchorGenerator(sizes=sizes, aspect_ratios=[ratios], **grid))

    anchors = _anchors_of(generator)
    observed.fit = boxes, is_background(best_overlaps(boxes, anchors))
    return check_fit(boxes, anchors, is_background, make, tables[0].terms)


def _upright_anchors_in(model: torch.nn.Module) -> list[Floats]:
    """XYXY, for each feature level. FCOS has such a generator too, but only for its grid."""
    return [level for owner in _owners_in(model) for level in _anchors_of(owner.anchor_generator).cells]


def _owners_in(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if type(getattr(module, "anchor_generator", None)) is DefaultAnchorGenerator
        and isinstance(getattr(module, "anchor_matcher", None), Matcher)
    ]


def _anchors_of(generator: Any) -> Anchors:
    cells = [level.cpu().double().numpy() for level in generator.cell_anchors]
    return Anchors(cells, generator.strides, generator.offset)


def _at_training_size(table: Table, step: int, resizing: Sequence[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        boxes = table.corners.clip(0, np.tile(table.object_sizes, 2))
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    rows = np.flatnonzero(table.candidates & (table.modes != XYWHA) & has_area)[::step]
    images, index = np.unique(table.image[rows], return_inverse=True)
    scales = np.array([_scale_of(table.sizes[image], resizing) for image in images]).reshape(-1, 2)
    return np.asarray(boxes[rows] * np.tile(scales[index], 2))


def _scale_of(size: Floats, resizing: Sequence[Any]) -> tuple[float, float]:
    width, height = int(size[0]), int(size[1])
    across = down = 1.0
    for augmentation in resizing:
        transform = augmentation.get_transform(np.broadcast_to(np.uint8(0), (height, width, 3)))
        if isinstance(transform, T.ResizeTransform):
            across, down = across * transform.new_w / width, down * transform.new_h / height
            width, height = transform.new_w, transform.new_h
        elif isinstance(transform, T.CropTransform):
            width, height = transform.w, transform.h
    return across, down
