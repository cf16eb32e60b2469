"""Reads detectron2 records into a table, whatever their fields hold."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from d2_ddp_guard.data import MISSING, XYWHA, Table, columns
from d2_ddp_guard.data.readers.masks import describe_masks, join_masks
from d2_ddp_guard.data.table import PanopticLabels

# A loader unpickles records on demand; their polygons are summed up, and freed, this many records at a time.
_RECORDS_AT_A_TIME = 512
_IMAGE_FIELDS = ("file_name", "image_id", "width", "height", "sem_seg_file_name", "pan_seg_file_name")
_FIELDS = ("bbox", "bbox_mode", "category_id", "iscrowd", "id", "area")


def table_from_records(records: Iterable[Any], *, masks: bool = True, **about: Any) -> Table:
    """Reads records into a table.

    `about` holds the table's name and other facts that records do not carry. Keypoints go with `masks`.
    """
    images: dict[str, list[Any]] = {key: [] for key in _IMAGE_FIELDS}
    stored: dict[str, list[Any]] = {key: [] for key in _FIELDS}
    counts, mask_parts, keypoint_parts = [], [], []
    lists_objects, segment_ids = False, []
    remaining = iter(records)
    while chunk := list(islice(remaining, _RECORDS_AT_A_TIME)):
        for key, values in images.items():
            values += [record.get(key) for record in chunk]
        lists_objects = lists_objects or any("annotations" in record for record in chunk)
        segment_ids += [_segment_ids(record.get("segments_info")) for record in chunk]
        counts += [len(record.get("annotations") or ()) for record in chunk]
        objects = [annotation for record in chunk for annotation in record.get("annotations") or ()]
        for key, values in stored.items():
            values += [annotation.get(key, MISSING) for annotation in objects]
        if masks:
            mask_parts.append(describe_masks([annotation.get("segmentation") for annotation in objects]))
            keypoint_parts.append(columns.keypoints([annotation.get("keypoints") for annotation in objects]))

    modes, odd_modes = columns.modes(stored["bbox_mode"])
    boxes, odd_boxes = columns.boxes(stored["bbox"], modes == XYWHA)
    categories, odd_categories = columns.numbers(stored["category_id"])
    categories[list(odd_categories)] = np.nan
    crowd, _, odd_crowds = columns.crowds(stored["iscrowd"])
    sizes, odd_sizes = columns.sizes(images["width"], images["height"])
    image = np.repeat(np.arange(len(counts)), np.array(counts, dtype=np.int64))
    points = np.concatenate(keypoint_parts, axis=1) if keypoint_parts else (None, None, None)
    return Table(
        file_names=images["file_name"],
        image_ids=images["image_id"],
        sizes=sizes,
        label_files=images["sem_seg_file_name"] if any(images["sem_seg_file_name"]) else None,
        panoptic=PanopticLabels(images["pan_seg_file_name"], segment_ids) if any(images["pan_seg_file_name"]) else None,
        lists_objects=lists_objects,
        image=image,
        position=np.arange(len(image)) - np.searchsorted(image, image),
        boxes=boxes,
        modes=modes,
        categories=categories,
        crowd=crowd,
        annotation_ids=stored["id"],
        areas=columns.numbers(stored["area"])[0] if masks else None,
        masks=join_masks(mask_parts) if mask_parts else None,
        keypoint_numbers=points[0],
        keypoints_visible=points[1],
        keypoints_in_pixels=points[2],
        odd={"bbox": odd_boxes, "bbox_mode": odd_modes, "category_id": odd_categories, "iscrowd": odd_crowds},
        # The mapper fills in a size that a record leaves out.
        odd_images={key: {row: odd[row] for row in odd if odd[row] is not None} for key, odd in odd_sizes.items()},
        **about,
    )


def _segment_ids(segments: Any) -> Sequence[Any]:
    return [each.get("id") for each in segments if isinstance(each, Mapping)] if isinstance(segments, list) else ()


def is_record(record: Any) -> bool:
    """True if `record` has detectron2's standard shape, which `table_from_records` needs."""
    objects = record.get("annotations") if isinstance(record, Mapping) else False
    return objects is None or (isinstance(objects, (list, tuple)) and all(isinstance(o, Mapping) for o in objects))
