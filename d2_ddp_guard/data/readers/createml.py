"""Reads the JSON of Apple's Create ML, whose x and y are the centre of a box, in pixels."""

import re
from typing import Any

from d2_ddp_guard.data.geometry import AS_CENTRED
from d2_ddp_guard.data.readers import jsonfile, shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields, nested
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape

_TITLE = "Create ML JSON"
_IMAGE_KEYS = ("image", "imagefilename", "imageFilename", "imageURL")
_IMAGE = re.compile(rf'"({"|".join(_IMAGE_KEYS)})"\s*:\s*"')
_OBJECTS = re.compile(r'"coordinates"\s*:\s*\{|"annotations?"\s*:\s*\[\s*\]')


def _read(path: str, _: Hints) -> Labels:
    pictures, unused = [], []
    for number, entry in enumerate(textfile.read_json(path, list[dict[str, Any]], _TITLE), 1):
        name = next((entry[key] for key in _IMAGE_KEYS if key in entry), None)
        objects_key = "annotations" if entry.get("annotations") else "annotation"
        objects = entry.get(objects_key) or []
        unused += [
            key for key, value in entry.items() if key != objects_key and value and isinstance(value, (list, dict))
        ]
        if not isinstance(name, str) or not isinstance(objects, list):
            jsonfile.refuse(path, f'it is {_TITLE}, but entry {number} lacks an "image" or a list of "annotations"')
        pictures.append(Picture(name, shapes.shapes_of(objects, _shape)))
    return Labels(pictures, reading=AS_CENTRED, unused=unused)


def _shape(fields: Fields) -> Shape:
    box = shapes.numbers(*map(nested(fields, "coordinates").pop, ("x", "y", "width", "height")))
    if fields.get("type") == "rectangle":
        del fields["type"]
    return Shape(box, label=shapes.name_of(fields.pop("label", None)))


CREATEML = Format(
    id="createml",
    title=_TITLE,
    suffixes=(".json",),
    sniff=lambda head: head.startswith("[") and _IMAGE.search(head) and _OBJECTS.search(head),
    read=_read,
    layout='an annotation has a "label", and "coordinates" with the centre\'s x and y, a width and a height in pixels',
)
