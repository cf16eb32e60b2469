"""Confirms a dataset's fault on the output of a custom mapper, which may remap classes or convert boxes.

The confirming functions return True if the fault survives the mapper, False if the mapper corrects it, and None if that
cannot be determined.
"""

import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from detectron2.structures import BoxMode, Instances

from d2_ddp_guard.core import plain
from d2_ddp_guard.data import XYWH, XYXY, Fault, Floats, Mask, Requirements, geometry
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, BOX_DEGENERATE
from d2_ddp_guard.data.rules.classes import CATEGORY_INVALID, NUM_CLASSES_TOO_LARGE, NUM_CLASSES_TOO_SMALL
from d2_ddp_guard.data.rules.images import SEMANTIC_LABEL_INVALID
from d2_ddp_guard.data.rules.keypoints import KEYPOINTS_INVALID
from d2_ddp_guard.data.rules.masks import BOX_MASK_DISAGREE, MASKS_MISSING
from d2_ddp_guard.data.rules.object_counts import OBJECTS_DROPPED
from d2_ddp_guard.integrations.d2.loading import samples
from d2_ddp_guard.pytorch.randomness import random_state_kept

Mapper = Callable[[Any], Any]

_MOST_RECORDS_TRIED = 6
_CRASHED = object()
# Augmentations may enlarge a one-pixel box a few times, but not to a real object's size.
_TINY_SHARE_OF_IMAGE = 0.02


def confirm(fault: Fault, records: Any, mapper: Mapper, requirements: Requirements) -> bool | None:
    """Runs `mapper` on a few faulty records, and returns whether `fault` survives, or None if that is unclear.

    `records[i]` is the record of the table's image i, or None.
    """
    if fault.verdict:
        return confirm_format(fault, records, mapper)
    answers = []
    for image in fault.images[:_MOST_RECORDS_TRIED] or _images_with(fault.rows, fault):
        if (record := records[image]) is None:
            continue
        sample = _try(mapper, record)
        if sample is not _CRASHED:
            answers.append(_shows_in(sample, fault, image, requirements))
        elif fault.images:
            answers.append(True)
        else:  # the fault is the cause only if the record maps without the faulty objects
            rest = _only(record, fault, image, ~fault.rows)
            answers.append(not rest["annotations"] or _try(mapper, rest) is not _CRASHED or None)
    if False in answers and (True not in answers or _is_about_all_records(fault)):
        return False
    return True if True in answers else None


def _is_about_all_records(fault: Fault) -> bool:
    """True if `fault` is a claim about the whole dataset, which a single good sample disproves."""
    rules = (NUM_CLASSES_TOO_LARGE.id, SEMANTIC_LABEL_INVALID.id)
    return fault.finding.severity == "warning" and fault.finding.rule in rules


def _shows_in(sample: Any, fault: Fault, image: int, requirements: Requirements) -> bool | None:
    """Returns whether `fault` is visible in the mapped `sample` of the table's `image`, or None if that is unclear."""
    rule, instances = fault.finding.rule, samples.instances_in(sample)
    if fault.images and rule == OBJECTS_DROPPED.id:  # the dataset has none, but a mapper may make its own
        return None if instances is None else not len(instances)
    if fault.images:
        labels = sample.get("sem_seg") if isinstance(sample, dict) else None
        head = requirements.semantic_head
        if rule != SEMANTIC_LABEL_INVALID.id or not isinstance(labels, torch.Tensor) or head is None:
            return None if sample is None else False
        if fault.finding.severity == "warning":
            return len(set(labels.unique().tolist()) - {requirements.semantic_ignore}) <= 1
        return bool(((labels >= head.count) & (labels != requirements.semantic_ignore)).any())
    if instances is None:
        return None
    went_in = fault.table.candidates & (fault.table.image == image)
    if rule == BBOX_NORMALIZED.id:
        return bool((_relative_sides(instances) < _TINY_SHARE_OF_IMAGE).all(axis=1).any())
    if rule in (NUM_CLASSES_TOO_SMALL.id, CATEGORY_INVALID.id):
        return rule in [each.finding.rule for each in samples.check_sample(sample, requirements.head)]
    if rule == NUM_CLASSES_TOO_LARGE.id:
        return bool(np.isin(instances.get_fields().get("gt_classes", 0), fault.table.categories[went_in]).all())
    if rule == BOX_DEGENERATE.id:  # an inverted box is flipped and not lost, so only an empty one can tell
        is_inverted = (geometry.sides(fault.table.corners[went_in & fault.rows]) < 0).any()
        return bool(is_inverted or instances.gt_boxes.nonempty().sum() < went_in.sum())
    if rule == BOX_MASK_DISAGREE.id:
        return _disagrees_with_masks(instances)
    if rule == MASKS_MISSING.id:
        return len(instances) > 0 and not instances.has("gt_masks")
    if rule == KEYPOINTS_INVALID.id:
        points = instances.gt_keypoints.tensor.shape[1] if instances.has("gt_keypoints") else 0
        return len(instances) > 0 and points != requirements.keypoints
    return rule == OBJECTS_DROPPED.id and len(instances) < went_in.sum()


def confirm_format(fault: Fault, records: Any, mapper: Mapper) -> bool | None:
    """Returns whether boxes in a wrong format are still wrong after `mapper`, by a majority of a few records.

    Returns None on a tie, or if no record gives an answer.
    """
    answers = []
    for image in _images_with(fault.verdict.telling, fault):
        instances = samples.instances_in(_try(mapper, records[image]))
        if instances is not None and len(instances) and instances.gt_boxes.tensor.shape[1] == 4:
            answer = _disagrees_with_masks(instances)
            if answer is None:
                answer = _has_declared_sizes(instances, fault, image)
            if answer is None and _honours_bbox_mode(mapper, records[image], instances):
                answer = True
            answers.append(answer)
    lead = answers.count(True) - answers.count(False)
    return lead > 0 if lead else None


def _images_with(rows: Mask, fault: Fault) -> Iterator[int]:
    """Yields a few evenly spaced images among those that have an object in `rows`."""
    images = np.unique(fault.table.image[rows])
    yield from images[:: 1 + (len(images) - 1) // _MOST_RECORDS_TRIED].tolist() if len(images) else ()


def _only(record: Any, fault: Fault, image: int, rows: Mask) -> Any:
    """Returns a copy of the `record` of `image` that has only the annotations in `rows`."""
    positions = fault.table.position[rows & ~fault.table.unloaded & (fault.table.image == image)]
    return {**record, "annotations": [record["annotations"][position] for position in positions]}


def _try(mapper: Mapper, record: Any) -> Any:
    """Returns `mapper(record)` under a fixed seed, `_CRASHED` if it raises, or None if the mapper cannot be copied.

    Both are deep-copied, since a mapper may have state and may edit its input.
    """
    with random_state_kept():
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            twin = copy.deepcopy(mapper)
        except Exception:
            return None
        try:
            return twin(copy.deepcopy(record))
        except Exception:
            return _CRASHED


def _relative_sides(instances: Instances) -> Floats:
    boxes = instances.gt_boxes.tensor.double().numpy()
    sides = boxes[:, 2:4] if boxes.shape[1] == 5 else geometry.sides(boxes)
    return np.asarray(sides / np.array(instances.image_size[::-1]))


def _disagrees_with_masks(instances: Instances) -> bool | None:
    """Returns whether many of the boxes miss the extents of their masks, or None if there are no masks."""
    extents = samples.mask_extents(instances).clip(0, np.tile(instances.image_size[::-1], 2))
    if np.isnan(extents).all():
        return None
    overlaps = geometry.paired_iou(instances.gt_boxes.tensor.double().numpy(), extents)
    return bool((overlaps < 0.6).mean() > 0.3)


def _has_declared_sizes(instances: Instances, fault: Fault, image: int) -> bool | None:
    """Returns whether the mapped boxes have the sizes of the declared format, rather than those of the actual one.

    Returns None if both or neither match. Sizes relative to the image survive resizing and flipping, but not cropping.
    """
    table, seen = fault.table, _relative_sides(instances)
    size = table.sizes[image]

    def matches(reading: geometry.BoxReading) -> bool:
        xyxy = reading.to_corners(table.boxes[table.image == image]).clip(0, np.tile(size, 2))
        expected = np.abs(geometry.sides(xyxy)) / size
        return bool((np.abs(seen[:, None] - expected[None]) < 0.01).all(axis=2).any(axis=1).all())

    declared, actual = matches(fault.verdict.declared), matches(fault.verdict.actual)
    return None if declared == actual else declared


def _honours_bbox_mode(mapper: Mapper, record: Any, instances: Instances) -> bool:
    """True if the mapper gives the same boxes when the record is rewritten in the other mode, so it trusts the mode."""
    rewritten = copy.deepcopy(record)
    for annotation in rewritten["annotations"]:
        if annotation.get("bbox_mode") in (XYXY, XYWH):
            mode, other = BoxMode(annotation["bbox_mode"]), BoxMode(XYXY + XYWH - annotation["bbox_mode"])
            # Integers stay integers: detectron2's transforms round those, and not floats.
            annotation.update(bbox=BoxMode.convert(plain(annotation["bbox"]), mode, other), bbox_mode=other)
    again: Any = samples.instances_in(_try(mapper, rewritten))
    is_whole = again is not None and len(again) == len(instances)
    return is_whole and bool(torch.allclose(again.gt_boxes.tensor, instances.gt_boxes.tensor, atol=0.1))
