"""Reads detectron2 records into a table, whatever their fields hold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from d2_ddp_guard.data.masks import mask_extent
from d2_ddp_guard.data.table import MODE_INVALID, MODE_MISSING, MODE_NAMES, XYWHA, Floats, Table

# Masks are evidence for the box format, which a sample settles: the first ones, then ever fewer.
_ALL_MASKS_UP_TO = 500
_PLAIN_NUMBERS = {int, float}


class _Missing:
    def __repr__(self) -> str:
        return "missing"


MISSING = _Missing()


def table_from_records(records: Iterable[Any], *, masks: bool = True, **about: Any) -> Table:
    """`about` holds the table's name and other facts that records do not carry."""
    file_names, image_ids, sizes = [], [], []
    places, modes, categories, ids, areas = [], [], [], [], []
    boxes: list[Any] = []
    extents: dict[int, Sequence[float]] = {}
    crowds, next_mask = 0, 0 if masks else math.inf
    for image, record in enumerate(records):
        file_names.append(record.get("file_name"))
        image_ids.append(record.get("image_id"))
        sizes.append((_number(record.get("width")), _number(record.get("height"))))
        for position, annotation in enumerate(record.get("annotations") or ()):
            if annotation.get("iscrowd", 0) != 0:
                crowds += 1
                continue
            row = len(boxes)
            places.append((image, position))
            boxes.append(annotation.get("bbox", MISSING))
            modes.append(annotation.get("bbox_mode", MISSING))
            categories.append(annotation.get("category_id", MISSING))
            ids.append(annotation.get("id"))
            areas.append(annotation.get("area", math.nan))
            if row >= next_mask:
                next_mask = row + 1 + row // _ALL_MASKS_UP_TO
                if (extent := mask_extent(annotation.get("segmentation"))) is not None:
                    extents[row] = extent

    mode_column, odd_modes = mode_codes(modes)
    box_column, odd_boxes = _box_column(boxes, mode_column == XYWHA)
    category_column, odd_categories = _number_column(categories)
    image_column, position_column = np.array(places, dtype=np.int64).reshape(-1, 2).T
    size_column = np.array(sizes, dtype=np.float64).reshape(-1, 2)
    return Table(
        crowds=crowds,
        file_names=file_names,
        image_ids=image_ids,
        sizes=np.where(size_column > 0, size_column, np.nan),
        image=image_column,
        position=position_column,
        boxes=box_column,
        modes=mode_column,
        categories=category_column,
        annotation_ids=ids,
        areas=_number_column(areas)[0],
        mask_extents=extents,
        odd={"bbox": odd_boxes, "bbox_mode": odd_modes, "category_id": odd_categories},
        **about,
    )


def is_record(record: Any) -> bool:
    """Whether `record` has detectron2's standard shape, which `table_from_records` needs."""
    if not isinstance(record, Mapping):
        return False
    annotations = record.get("annotations")
    if annotations is None:
        return True
    return isinstance(annotations, (list, tuple)) and all(isinstance(item, Mapping) for item in annotations)


def mode_codes(modes: Sequence[Any]) -> tuple[Any, dict[int, Any]]:
    """The column of box modes, and by row the values that detectron2 cannot convert."""
    numbers, _ = _number_column(modes)
    known = (numbers[:, None] == list(MODE_NAMES)).any(axis=1)
    column = np.where(known, numbers, MODE_INVALID).astype(np.int64)
    odd = {row: modes[row] for row in np.flatnonzero(~known).tolist()}
    column[[row for row, mode in odd.items() if mode is MISSING]] = MODE_MISSING
    return column, odd


def _number(value: Any) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    try:
        return float(value) if isinstance(value, Real) else math.nan
    except OverflowError:
        return math.inf


def _number_column(values: Sequence[Any]) -> tuple[Floats, dict[int, Any]]:
    if all(issubclass(kind, (int, float)) for kind in set(map(type, values))):
        try:
            return np.array(values, dtype=np.float64), {}
        except OverflowError:
            pass
    column = np.array([_number(value) for value in values], dtype=np.float64)
    return column, {row: values[row] for row in np.flatnonzero(np.isnan(column)).tolist()}


def _box_column(boxes: Sequence[Any], rotated: Any) -> tuple[Floats, dict[int, Any]]:
    """None inside a box is a number that is not finite. Any other shape or type is odd."""
    flat: list[Any] = []
    odd = {}
    for row, (box, has_angle) in enumerate(zip(boxes, rotated.tolist(), strict=True)):
        numbers = box.tolist() if hasattr(box, "tolist") else box
        if not isinstance(numbers, (list, tuple)) or len(numbers) != 4 + has_angle:
            odd[row], numbers = box, [math.nan] * 4
        elif not _PLAIN_NUMBERS.issuperset(map(type, numbers)):
            if not all(item is None or isinstance(item, Real) or hasattr(item, "ndim") for item in numbers):
                odd[row] = box
            numbers = [_number(item) for item in numbers]
        if len(numbers) == 5:
            numbers = numbers[:4] if math.isfinite(_number(numbers[4])) else [math.nan] * 4
        flat += numbers
    return _number_column(flat)[0].reshape(-1, 4), odd
