"""Reads the XML files of MIT's LabelMe, which CVAT also writes. They share their root with Pascal VOC."""

import re
from functools import partial
from xml.etree.ElementTree import Element

from d2_ddp_guard.data.readers import shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields, discard
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape
from d2_ddp_guard.data.rules.exports import SET_ASIDE

_OWN_TAGS = re.compile(r"<(imagesize|pt|segm|sourceAnnotation)>")
_ROTATION = re.compile(r"\brotation=([^,\s]+)")
_TITLE = "LabelMe XML"


def _read(path: str, _: Hints) -> Labels:
    root = textfile.read_xml(path, "annotation", _TITLE)
    size = root.findtext("imagesize/ncols"), root.findtext("imagesize/nrows")
    objects = enumerate(root.iterfind("object"), 1)
    read = [shapes.read_entry(place, partial(_shape, entry), entry) for place, entry in objects]
    picture = Picture(root.findtext("filename", "").strip(), read, size)
    has_masks = root.find("object/segm") is not None
    return Labels([picture], remarks=["an object with a mask file is read as its box"] if has_masks else ())


def _shape(entry: Element, fields: Fields) -> Shape:
    points = shapes.numbers(*(point.findtext(axis) for point in entry.iterfind("polygon/pt") for axis in "xy"))
    if fields.pop("deleted", "").strip() == "1":
        shape = Shape(flaw=SET_ASIDE, detail="it is deleted")
    elif (box := entry.find("segm/box")) is not None:
        shape = shapes.rectangle(shapes.numbers(*map(box.findtext, ("xmin", "ymin", "xmax", "ymax"))))
    elif fields.get("type", "").strip() == "bounding_box":
        rotation = _ROTATION.search(fields.get("attributes", ""))
        fields["attributes"] = _ROTATION.sub("", fields.get("attributes", "")).strip(", ")
        shape = shapes.rectangle(points, shapes.numbers(rotation[1])[0] if rotation else 0)
    else:
        shape = shapes.polygon(points)
    shape.label = fields.pop("name", "")
    discard(fields, "polygon", "segm", "type")
    return shape


LABELME_XML = Format(
    id="labelme-xml",
    title=_TITLE,
    suffixes=(".xml",),
    sniff=lambda head: re.search(r"<annotation[\s>]", head) and _OWN_TAGS.search(head) and "<bndbox>" not in head,
    read=_read,
    layout="an <object> has a <name>, and a <polygon> of <pt> with <x> and <y>",
    is_per_image=True,
)
