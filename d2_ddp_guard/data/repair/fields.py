"""Repairs types, ids, polygons and the fields that evaluation needs."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from d2_ddp_guard.data import MaskKind
from d2_ddp_guard.data.columns import as_flag, is_number, to_float
from d2_ddp_guard.data.progress import with_progress
from d2_ddp_guard.data.readers.coco import parent_category_of
from d2_ddp_guard.data.readers.masks import FEWEST_NUMBERS, describe_masks, runs_of
from d2_ddp_guard.data.repair.changes import Repair
from d2_ddp_guard.data.repair.loading import segmentation_of

_AT_A_TIME = 4096
_NUMBER_TYPES = frozenset([int, float])


def _as_number(value: Any) -> Any:
    """Turns text that spells a finite number into that number, also inside lists. Returns `value` if it has none."""
    if isinstance(value, list):
        if _NUMBER_TYPES.issuperset(map(type, value)):
            return value
        converted = list(map(_as_number, value))
        return value if all(map(operator.is_, converted, value)) else converted
    if isinstance(value, str) and math.isfinite(number := to_float(value)):
        return int(value) if value.strip().lstrip("-").isdecimal() else number
    return value


def _as_whole(value: Any) -> Any:
    value = _as_number(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def numbers_in_text(job: Repair) -> None:
    for image in job.content["images"]:
        for key in image.keys() & {"width", "height"}:
            job.set(image, key, _as_whole(image[key]), "image sizes made whole numbers")
    for each in with_progress(job.annotations, "repairing numbers", " objects"):
        for key in each.keys() & {"bbox", "area", "segmentation", "keypoints", "num_keypoints", "ignore"}:
            job.set(each, key, _as_number(each[key]), "numbers stored as text converted")
        if not is_number(stored := each.get("iscrowd", 0)) and (flag := as_flag(stored)) is not None:
            job.set(each, "iscrowd", flag, '"iscrowd" made a number')


def ids(job: Repair) -> None:
    images = job.content["images"]
    distinct = list({repr(image): image for image in images}.values())
    job.changes["identical image entries removed"] += len(images) - len(distinct)
    job.content["images"] = distinct
    _unify(job, distinct, "image_id")
    _unify(job, job.content["categories"], "category_id")

    annotations, taken = job.annotations, set()
    numbers = [_as_whole(each.get("id")) for each in annotations]
    fresh = max((number for number in numbers if type(number) is int), default=0)
    for each, number in zip(with_progress(annotations, "repairing ids", " objects"), numbers, strict=True):
        if type(number) is int and number != 0 and number not in taken:
            job.set(each, "id", number, "ids made integers")
        else:
            fresh = max(fresh, 0) + 1
            job.set(each, "id", fresh, "annotation ids that were repeated, missing, 0 or no number replaced")
        taken.add(each["id"])


def _unify(job: Repair, entries: list[dict[str, Any]], reference: str) -> None:
    """Gives one type to the ids of `entries`, and to the annotations' `reference` to them."""
    stored = [entry.get("id") for entry in entries]
    canonical = [_as_whole(each) for each in stored]
    # "1" and 1 may be two entries.
    if not all(isinstance(each, (int, float, str)) for each in stored) or len(set(canonical)) != len(set(stored)):
        return
    if not all(isinstance(each, str) for each in stored):
        all_whole = all(type(each) is int for each in canonical)
        for entry, identity in zip(entries, canonical, strict=True):
            job.set(entry, "id", identity if all_whole else str(identity), "ids given one type")
    meant = {key: entry["id"] for key, entry in zip(canonical, entries, strict=True)}
    for each in job.annotations:
        if isinstance(value := each.get(reference), (int, float, str)) and _as_whole(value) in meant:
            job.set(
                each,
                reference,
                meant[_as_whole(value)],
                f'"{reference}" converted to the type of the id that it refers to',
            )


def parent_category(job: Repair, *, is_alone: bool) -> None:
    """Removes Roboflow's parent category. Other unused categories stay, to keep two files' numbering in step."""
    categories = job.content["categories"]
    parent = parent_category_of(categories)
    if parent is not None and "0" not in {repr(each.get("category_id")) for each in job.annotations}:
        categories.remove(parent)
        reminder = " (do the same for the other splits)" if is_alone else ""
        job.changes[f'unused parent category "{parent["name"]}" removed{reminder}'] += 1


def polygons(job: Repair) -> None:
    for each in with_progress(job.annotations, "repairing polygons", " objects"):
        parts = each.get("segmentation")
        if not isinstance(parts, list) or not parts:
            continue
        if all(map(_is_polygon, parts)):
            continue
        if all(map(is_number, parts)):
            job.set(each, "segmentation", parts := [parts], "flat polygons put in a list")
        if not all(isinstance(part, list) for part in parts):
            continue
        if _are_points(parts) or all(map(_are_points, parts)):
            rings = [parts] if _are_points(parts) else parts
            parts = [[number for point in ring for number in point] for ring in rings]
            job.set(each, "segmentation", parts, "polygons written as pairs of points flattened")
        if sound := list(filter(_is_polygon, parts)):
            job.set(each, "segmentation", sound, "bad polygons removed from objects that have a good one")
        else:
            job.set(each, "segmentation", [], "objects with no valid polygon kept as boxes, with no mask")


def _is_polygon(part: Any) -> bool:
    return isinstance(part, list) and len(part) >= FEWEST_NUMBERS and len(part) % 2 == 0 and _are_finite(part)


def _are_points(items: list[Any]) -> bool:
    return len(items) >= 3 and all(isinstance(xy, list) and len(xy) == 2 and all(map(is_number, xy)) for xy in items)


def _are_finite(values: list[Any]) -> bool:
    for value in values:  # noqa: SIM110 (a generator would take twice as long on the four numbers of a box)
        if type(value) not in _NUMBER_TYPES or not abs(value) < 1e300:
            return False
    return True


def is_box(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 4 and _are_finite(value)


def masks_from_boxes(job: Repair) -> None:
    for each in job.annotations:
        if not each.get("segmentation") and is_box(each.get("bbox")):
            x, y, width, height = each["bbox"]
            rectangle = [x, y, x + width, y, x + width, y + height, x, y + height]
            job.set(each, "segmentation", [rectangle], "missing masks made from boxes")


def evaluation_fields(job: Repair, *, crowd_flags: bool) -> None:
    arealess = [each for each in job.annotations if not _are_finite([each.get("area")])]
    areas = dict(zip(map(id, arealess), areas_of(arealess), strict=True))
    for each in job.annotations:
        if crowd_flags and "iscrowd" not in each:
            job.set(each, "iscrowd", 0, 'missing "iscrowd" set to 0')
        if (area := areas.get(id(each))) is not None:
            job.set(each, "area", area, 'missing "area" computed')
        if isinstance(points := each.get("keypoints"), list) and "num_keypoints" not in each and _are_finite(points):
            job.set(each, "num_keypoints", sum(flag > 0 for flag in points[2::3]), 'missing "num_keypoints" counted')


def area_of(annotation: dict[str, Any]) -> float | None:
    """Returns the area of an annotation's mask, or else of its box."""
    return areas_of([annotation])[0]


def areas_of(annotations: Sequence[dict[str, Any]]) -> list[float | None]:
    """Returns `area_of` each annotation. Their masks are described in batches, which is far quicker than one by one."""
    areas: list[float | None] = []
    for start in with_progress(range(0, len(annotations), _AT_A_TIME), "computing areas", " batches"):
        batch = annotations[start : start + _AT_A_TIME]
        stored: list[Any] = [segmentation_of(each) or None for each in batch]
        masks = describe_masks(stored, extents_of=[False] * len(batch))
        for row, has_polygons in enumerate((masks.kind == MaskKind.POLYGONS).tolist()):
            if has_polygons:
                areas.append(round(float(sum(map(_area_of_polygon, stored[row]))), 2))
            elif row in masks.rle_shapes:
                areas.append(float(sum(runs_of(stored[row]["counts"])[1::2].tolist())))
            else:
                areas.append(_area_of_box(batch[row].get("bbox")))
    return areas


def _area_of_polygon(numbers: Any) -> float:
    x, y = np.array(numbers, dtype=float).reshape(-1, 2).T
    previous = np.arange(-1, len(x) - 1)
    return float(abs(x @ y[previous] - y @ x[previous]) / 2)


def _area_of_box(box: Any) -> float | None:
    return round(float(max(box[2], 0) * max(box[3], 0)), 2) if is_box(box) else None
