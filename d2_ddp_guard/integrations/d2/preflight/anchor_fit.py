"""Gathers the model's own anchors, resize and matcher, to measure how they fit the training objects."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import XYWHA, Floats, Mask, Table
from d2_ddp_guard.data.rules.anchor_fit import Anchors, best_overlaps, check_fit
from d2_ddp_guard.data.summary import Observations
from d2_ddp_guard.pytorch.randomness import random_state_kept

_MOST_OBJECTS = 4000
# Those that need no pixels to choose their transform, and those that move no box.
_RESIZING = (T.ResizeShortestEdge, T.Resize, T.RandomCrop)
_KEEPING_SIZES = (T.RandomFlip, T.RandomBrightness, T.RandomContrast, T.RandomSaturation, T.RandomLighting)


def check_anchor_fit(
    model: torch.nn.Module, mapper: Any, tables: Sequence[Table], observed: Observations
) -> list[Finding] | str:
    """Findings, or why the fit cannot be measured. What is measured goes into `observed`."""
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
        return _anchors_of(
            DefaultAnchorGenerator(
                sizes=sizes, aspect_ratios=[ratios], strides=generator.strides, offset=generator.offset
            )
        )

    anchors = _anchors_of(generator)
    observed.fit = boxes, is_background(best_overlaps(boxes, anchors))
    return check_fit(boxes, anchors, is_background, make, tables[0].terms)


def upright_anchors_in(model: torch.nn.Module) -> list[Floats]:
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
    return Anchors(
        [level.cpu().double().numpy() for level in generator.cell_anchors], generator.strides, generator.offset
    )


def _at_training_size(table: Table, step: int, resizing: Sequence[Any]) -> Floats:
    with np.errstate(invalid="ignore"):
        boxes = table.corners.clip(0, np.tile(table.object_sizes, 2))
        rows = np.flatnonzero(table.candidates & (table.modes != XYWHA) & (boxes[:, 2:] > boxes[:, :2]).all(axis=1))[
            ::step
        ]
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
