"""Reads the JSON files of the labelme program, and of those that follow it, such as AnyLabeling."""

import math
import re
from functools import partial
from typing import Any

import msgspec

from d2_ddp_guard.data.readers import shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields, discard
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape
from d2_ddp_guard.data.rules.exports import NO_AREA, OTHER_KIND, SET_ASIDE

_KEYS = re.compile(r'"(shapes"\s*:\s*\[|imagePath"\s*:|imageData"\s*:)')
_TITLE = "LabelMe JSON"


class _File(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    image_path: Any = ""
    image_width: Any = None
    image_height: Any = None


def _read(path: str, _: Hints) -> Labels:
    content = textfile.read_json(path, _File, _TITLE)
    size = content.image_width, content.image_height
    read = shapes.shapes_of(content.shapes, partial(_shape, size=size))
    groups = [each.get("group_id") if isinstance(each, dict) else None for each in content.shapes]
    return Labels([Picture(shapes.name_of(content.image_path), shapes.join_groups(read, groups), size)])


def _shape(fields: Fields, size: tuple[Any, Any]) -> Shape:
    kind, points = fields.pop("shape_type", None) or "polygon", shapes.flat(fields.pop("points"))
    label = shapes.name_of(fields.pop("label", None))
    if label == "__ignore__":
        shape = Shape(flaw=SET_ASIDE, detail="its label is __ignore__")
    elif kind in ("polygon", "rotation", "oriented_rectangle"):
        shape = shapes.polygon(points)
    elif kind == "rectangle":
        shape = shapes.rectangle(points)
    elif kind == "circle":
        radius = math.dist(points[:2], points[2:])
        shape = shapes.ellipse(points[0], points[1], radius, radius)
    elif kind == "mask":
        patch = shapes.png_channel(fields.pop("mask"), "L")
        shape = shapes.painted(shapes.canvas(size), int(points[0]), int(points[1]), patch)
    else:
        flaw = NO_AREA if kind in ("point", "points", "line", "linestrip") else OTHER_KIND
        shape = Shape(flaw=flaw, detail=f"it is a {shapes.name_of(kind):.40}")
    if shape.polygons or shape.rle:  # the points of a turned rectangle already show its direction
        discard(fields, "group_id", "direction")
    shape.label = label
    return shape


LABELME = Format(
    id="labelme",
    title=_TITLE,
    suffixes=(".json",),
    sniff=lambda head: head.startswith("{") and _KEYS.search(head),
    read=_read,
    layout='a shape has a "label", a "shape_type", and "points" as [[x, y], ...]',
    is_per_image=True,
)
