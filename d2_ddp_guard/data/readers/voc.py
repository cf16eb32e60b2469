"""Reads Pascal VOC annotations, with the turned boxes that roLabelImg and CVAT write into them."""

import math
import re
from xml.etree.ElementTree import Element

from d2_ddp_guard.data.geometry import AS_XYXY
from d2_ddp_guard.data.readers import shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields, discard
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape
from d2_ddp_guard.data.rules.exports import FURTHER_BOX

_SIDES = ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax")
_TURNED = ("robndbox/cx", "robndbox/cy", "robndbox/w", "robndbox/h", "robndbox/angle")
_ABOUT_THE_IMAGE = ("folder", "filename", "path", "source", "owner", "size", "segmented")
_TITLE = "Pascal VOC"


def _read(path: str, _: Hints) -> Labels:
    root = textfile.read_xml(path, "annotation", _TITLE)
    size = root.findtext("size/width"), root.findtext("size/height")
    objects = list(root.iter("object"))
    read = shapes.shapes_of(objects, _shape)
    for place, entry in enumerate(objects, 1):
        read += [Shape(flaw=FURTHER_BOX, place=place) for _ in entry.findall("bndbox")[1:]]
    unused = [f"<{each.tag}>" for each in root if _is_unknown(each)]
    unused += ["<part>" for entry in objects for part in entry.findall("part") if len(part)]
    return Labels([Picture(root.findtext("filename", "").strip(), read, size)], reading=AS_XYXY, unused=unused)


def _is_unknown(element: Element) -> bool:
    return element.tag not in _ABOUT_THE_IMAGE and len(element) > 0 and next(element.iter("object"), None) is None


def _shape(fields: Fields) -> Shape:
    if _TURNED[0] in fields:  # roLabelImg's angle is in radians, clockwise
        x, y, width, height, angle = shapes.numbers(*(fields.pop(key, None) for key in _TURNED))
        shape = shapes.rectangle([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle))
    elif fields.keys().isdisjoint(_SIDES):
        raise KeyError("bndbox")
    else:
        box = shapes.numbers(*(fields.pop(key, None) for key in _SIDES))
        (degrees,) = shapes.numbers(fields.pop("attributes/rotation", None) or 0)
        shape = shapes.rectangle(box, degrees) if degrees % 360 else Shape(box)
    shape.label = fields.pop("name", "")
    if fields.get("type") in ("bndbox", "robndbox"):
        del fields["type"]
    discard(fields, "part", "a second bndbox")  # `_read` counts these
    return shape


VOC = Format(
    id="voc",
    title=_TITLE,
    suffixes=(".xml",),
    sniff=re.compile(r"<annotation[\s>]").search,
    read=_read,
    layout="an <object> has a <name>, and a <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>",
    is_per_image=True,
)
