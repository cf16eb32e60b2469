"""Writes a labelling tool's export as the content of a COCO file."""

import os
from typing import Any

from d2_ddp_guard.core import errors_in
from d2_ddp_guard.data import XYWH
from d2_ddp_guard.data.geometry import BoxReading
from d2_ddp_guard.data.readers.export import Export
from d2_ddp_guard.data.readers.jsonfile import refuse
from d2_ddp_guard.data.repair import fields, shapes
from d2_ddp_guard.data.repair.changes import Repair
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import check_boxes


def convert(export: Export, *, stored_as: BoxReading | None = None, masks_from_boxes: bool = False) -> Repair:
    """Returns an export as COCO content, with file names that are relative to the result's `images`.

    Raises GuardError where the copy would be wrong.
    """
    if any(item.size is None for item in export.items):
        refuse(
            export.name, "COCO needs the size of each image, and no image was found; give their folder with --images"
        )
    if stored_as and any(item.labels.reading is None for item in export.items if item.objects):
        refuse(export.name, f"{export.format.title} stores corners, so --box-format does not apply")
    faults = [] if stored_as else errors_in([fault.finding for fault in check_boxes(export.table())])
    if wrong := next((each for each in faults if each.rule == BBOX_MODE_MISMATCH.id), None):
        refuse(export.name, f"{wrong.message}; state their format with --box-format")

    records = export.records(stored_as)
    folder = os.path.commonpath(
        [os.path.abspath(os.path.dirname(each["file_name"])) for each in records] or [os.getcwd()]
    )
    objects = [(record["image_id"], each) for record in records for each in record["annotations"]]
    content = {
        "info": {"description": f"Converted from {export.format.title}"},
        "images": [_image(record, folder) for record in records],
        "annotations": [_annotation(number, *each) for number, each in enumerate(objects, 1)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(export.classes.names, 1)],
    }
    job = Repair(content, export.path, folder if export.image_folder else None)
    if any(item.stated_size() for item in export.items):
        shapes.image_files(job)
    if masks_from_boxes:
        fields.masks_from_boxes(job)
    for each in job.annotations:
        each["area"] = fields.area_of(each)
    return job


def _image(record: dict[str, Any], folder: str) -> dict[str, Any]:
    name = os.path.relpath(record["file_name"], folder).replace(os.sep, "/")
    return {"id": record["image_id"], "file_name": name, "width": record["width"], "height": record["height"]}


def _annotation(number: int, image: int, stored: dict[str, Any]) -> dict[str, Any]:
    x0, y0, x1, y1 = stored["bbox"]
    if stored["bbox_mode"] == XYWH:
        x1, y1 = x0 + x1, y0 + y1
    box = [round(each, 6) for each in (min(x0, x1), min(y0, y1), abs(x1 - x0), abs(y1 - y0))]
    about = {"id": number, "image_id": image, "category_id": stored["category_id"] + 1, "iscrowd": stored["iscrowd"]}
    return {**about, "bbox": box, "segmentation": stored.get("segmentation", [])}
