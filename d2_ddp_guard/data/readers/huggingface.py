"""Reads the metadata.jsonl of a Hugging Face image folder, which has a line of JSON for each image."""

import re
from functools import partial
from typing import Any

from d2_ddp_guard.data.geometry import AS_XYWH, AS_XYXY
from d2_ddp_guard.data.readers import jsonfile, shapes
from d2_ddp_guard.data.readers.fields import Fields
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape
from d2_ddp_guard.data.rules.exports import MALFORMED

_TITLE = "Hugging Face metadata.jsonl"
_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category_name", "category", "categories", "label", "labels", "category_id", "class", "classes")
_BOXES = re.compile(rf'"({"|".join(_BOX_KEYS)})"\s*:\s*\[')


def _read(path: str, hints: Hints) -> Labels:
    pictures = []
    read = partial(_shape, class_from=hints.class_from)
    for line, text in enumerate(jsonfile.read_utf8(path)[0].splitlines(), 1):
        if not text.strip():
            continue
        row = jsonfile.decode(text, f"{path}, line {line:,}")
        name = row.get(hints.image_from or "file_name") if isinstance(row, dict) else None
        if not isinstance(name, str):
            jsonfile.refuse(path, f'it is not laid out as {_TITLE} is: line {line:,} has no "file_name"')
        try:
            entries = _entries(row)
        except ValueError as error:
            objects = [Shape(flaw=MALFORMED, detail=str(error), place=line)]
        else:
            objects = [shapes.read_entry(line, read, each) for each in entries]
        pictures.append(Picture(name, objects, (row.get("width"), row.get("height"))))
    return Labels(pictures, reading=AS_XYWH, rival=AS_XYXY, remarks=[f"boxes are read as {AS_XYWH.layout}, in pixels"])


def _entries(row: Fields) -> list[Any]:
    """Returns a dict for each object. The file holds such dicts, or more often a list for each of their fields."""
    objects = row.get("objects", row) or []
    if isinstance(objects, list):
        return objects
    boxes = next((objects[key] for key in _BOX_KEYS if key in objects), None) if isinstance(objects, dict) else None
    if not isinstance(boxes, list):
        raise ValueError('it has no list under "bbox"')
    lists = {key: each for key, each in objects.items() if isinstance(each, list)}
    if any(len(each) != len(boxes) for key, each in lists.items() if key in _CLASS_KEYS):
        raise ValueError("its lists of boxes and of classes differ in length")
    # A list of another length, or a single value, is about the image.
    columns = {key: each for key, each in lists.items() if len(each) == len(boxes)}
    shared = {key: each for key, each in objects.items() if key not in (*columns, "file_name", "width", "height")}
    return [shared | {key: each[number] for key, each in columns.items()} for number in range(len(boxes))]


def _shape(fields: Fields, class_from: str | None) -> Shape:
    box = fields.pop(next((key for key in _BOX_KEYS if key in fields), "bbox"))
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError("its box is not a list of four numbers")
    key = class_from or next((each for each in _CLASS_KEYS if each in fields), "")
    return Shape(shapes.numbers(*box), label={class_from or "category": shapes.name_of(fields.pop(key, None))})


HUGGING_FACE = Format(
    id="huggingface",
    title=_TITLE,
    suffixes=(".jsonl",),
    sniff=lambda _: False,  # it is often added to a dataset in another format, for the Hub's viewer
    sniff_loosely=lambda head: '"file_name"' in head and _BOXES.search(head),
    read=_read,
    layout='a line has a "file_name", and "objects" with a list under "bbox" and one under "category"',
    place_word="line",
)
