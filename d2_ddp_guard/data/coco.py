"""Reads a COCO annotation file as it is stored, before detectron2's loader hides its faults."""

import json
import os
from typing import Any

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.data.records import MISSING, mode_codes, table_from_records
from d2_ddp_guard.data.rules.sources import unreadable
from d2_ddp_guard.data.table import XYWH, Table

_SECTIONS = ("images", "annotations", "categories")


def read_coco(path: str | os.PathLike[str], *, name: str | None = None, images: Any = None) -> Table:
    """Classes are numbered as detectron2 numbers them. Raises GuardError if the file is not COCO."""
    path = os.fspath(path)
    content = _load(path)
    try:
        return _to_table(content, path, name or path, images or "")
    except TypeError as error:
        reason = f"its ids or file names have the wrong types ({error})"
        raise GuardError([unreadable(path, reason)]) from None


def _load(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = json.load(file)
    except OSError as error:
        reason = error.strerror or str(error)
    except (ValueError, RecursionError) as error:
        reason = f"it is not valid JSON ({error})"
    else:
        reason = _why_not_coco(content)
    if reason:
        raise GuardError([unreadable(path, reason)])
    return content


def _why_not_coco(content: Any) -> str:
    if not isinstance(content, dict):
        return "it is not a COCO annotation file, whose top level is an object"
    for section in _SECTIONS:
        entries = content.get(section, [] if section == "annotations" else None)
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            return f'it is not a COCO annotation file: "{section}" is not a list of objects'
    if any("segments_info" in entry for entry in content.get("annotations", [])[:1]):
        return "it is a panoptic file, not an instances or keypoints file"
    return ""


def _to_table(content: dict[str, Any], path: str, name: str, images: Any) -> Table:
    declared = [category.get("id") for category in content["categories"]]
    names = {category.get("id"): category.get("name") for category in content["categories"]}
    classes = {category_id: index for index, category_id in enumerate(sorted(names))}
    records: dict[Any, dict[str, Any]] = {
        image.get("id"): {
            "file_name": os.path.join(images, image["file_name"]) if "file_name" in image else None,
            "image_id": image.get("id"),
            "width": image.get("width"),
            "height": image.get("height"),
            "annotations": [],
        }
        for image in content["images"]
    }
    for annotation in content.get("annotations", []):
        if annotation.get("image_id") in records:
            records[annotation["image_id"]]["annotations"].append(
                {**annotation, "bbox_mode": XYWH, "category_id": classes.get(annotation.get("category_id"))}
                | {"stored": annotation}
            )

    ordered = list(records.values())
    table = table_from_records(
        ordered, name=name, json_file=path, declared_ids=declared, class_names=[names[each] for each in classes]
    )
    stored = [
        ordered[image]["annotations"][position]["stored"]
        for image, position in zip(table.image.tolist(), table.position.tolist(), strict=True)
    ]
    table.odd["category_id"] = {row: stored[row].get("category_id", MISSING) for row in table.odd["category_id"]}
    table.ignored_modes = mode_codes([annotation.get("bbox_mode", MISSING) for annotation in stored])[0]
    return table
