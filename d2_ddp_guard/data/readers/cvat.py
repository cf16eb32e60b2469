"""Reads the XML of "CVAT for images"."""

import re
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from d2_ddp_guard.data.readers import jsonfile, shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape, numbers
from d2_ddp_guard.data.rules.exports import NO_AREA, OTHER_KIND

_TITLE = "CVAT XML"
_WITHOUT_AREA = ("points", "polyline", "skeleton")


def _read(path: str, _: Hints) -> Labels:
    pictures, names, unused = [], [], []
    for element in textfile.xml_children(path, "annotations", _TITLE, jsonfile.MOST_BYTES):
        if element.tag == "track":
            jsonfile.refuse(path, 'it is "CVAT for video", with tracks; export the task as "CVAT for images"')
        elif element.tag == "image":
            pictures.append(_picture(element))
            unused += ["<tag>"] * len(element.findall("tag"))
        elif element.tag == "meta":
            names += _declared_classes(element)
        elif element.tag != "version":
            unused.append(f"<{element.tag}>")
    if not pictures:
        jsonfile.refuse(path, "it starts as CVAT XML does, but has no <image>")
    return Labels(pictures, names, unused=unused)


def _declared_classes(meta: Element) -> list[str]:
    declared = (each for each in meta.iterfind("*/labels/label") if each.find("parent") is None)
    return [each.findtext("name", "") for each in declared if each.findtext("type") not in (*_WITHOUT_AREA, "tag")]


def _picture(image: Element) -> Picture:
    size, entries = (image.get("width"), image.get("height")), [each for each in image if each.tag != "tag"]
    read = [shapes.read_entry(at, partial(_shape, each.tag, size), each) for at, each in enumerate(entries, 1)]
    groups = [None if each.get("group_id") == "0" else each.get("group_id") for each in entries]
    return Picture(image.get("name", ""), shapes.join_groups(read, groups), size, image.get("subset", ""))


def _shape(kind: str, size: tuple[Any, Any], fields: Fields) -> Shape:
    def values(*keys: str) -> list[float]:
        return numbers(*map(fields.pop, keys))

    if kind == "box":
        shape = shapes.rectangle(values("xtl", "ytl", "xbr", "ybr"), numbers(fields.pop("rotation", 0))[0])
    elif kind == "polygon":
        shape = shapes.polygon(shapes.flat([point.split(",") for point in fields.pop("points").split(";")]))
    elif kind == "ellipse":
        shape = shapes.ellipse(*values("cx", "cy", "rx", "ry"), *numbers(fields.pop("rotation", 0)))
    elif kind == "mask":
        mask, (left, top, width, height) = shapes.canvas(size), map(int, values("left", "top", "width", "height"))
        runs = [int(run) for run in numbers(*fields.pop("rle").split(","))]
        if min(runs) < 0 or not sum(runs) == width * height <= 2 * mask.size:
            raise ValueError("its rle does not add up to its width and height")
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
        shape = shapes.painted(mask, left, top, patch)
    else:
        shape = Shape(flaw=NO_AREA if kind in _WITHOUT_AREA else OTHER_KIND, detail=f"it is a <{kind:.40}>")
    if shape.polygons or shape.rle:
        fields.pop("group_id", None)
    shape.label = fields.pop("label", "")
    return shape


CVAT = Format(
    id="cvat",
    title=_TITLE,
    suffixes=(".xml",),
    sniff=lambda head: re.search(r"<annotations[\s>/]", head) and re.search(r"<(meta|image|track)[\s>/]", head),
    read=_read,
    layout='a <box> has a label, xtl, ytl, xbr and ybr, and a <polygon> has points="x,y;x,y;..."',
)
