"""Reads the VGG Image Annotator, versions 1 and 2: exported JSON, project files and exported CSV."""

import json
import math
import re
from typing import Any

from d2_ddp_guard.data.readers import csvfile, jsonfile, shapes, textfile
from d2_ddp_guard.data.readers.fields import Fields, discard, left_in, nested
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape, numbers
from d2_ddp_guard.data.rules.exports import NO_AREA, OTHER_KIND

_KEYS = re.compile(r'"(regions|_via_\w+|base64_img_data)"\s*:')
_CSV_COLUMN = "region_shape_attributes"
_UNDEFINED = re.compile(r'(?<=":)undefined(?=[,}])')
_TITLE = "VIA"


def _sniff(head: str) -> Any:
    if head.startswith(("{", "[")):
        return _KEYS.search(head) and re.search(r'"(filename|_via_\w+)"', head)
    return _CSV_COLUMN in head and _header_of(head)


def _header_of(text: str) -> csvfile.Header | None:
    return next((each for each in csvfile.possible_headers(text) if _CSV_COLUMN in each.names), None)


def _read(path: str, _: Hints) -> Labels:
    if path.lower().endswith((".csv", ".tsv")):
        return _read_csv(path)
    content = textfile.read_json(path, dict | list, _TITLE)
    entries = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    pictures, unused = [], list[str]()
    for key, entry in entries.items() if isinstance(entries, dict) else enumerate(_regions(entries), 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("filename"), str):
            jsonfile.refuse(path, f'it is not laid out as VIA is: its entry {key!r:.80} has no "filename"')
        pictures.append(Picture(entry["filename"], shapes.shapes_of(_regions(entry.get("regions")), _shape)))
        unused += left_in({"file_attributes": entry.get("file_attributes")})
    return Labels(pictures, unused=unused)


def _regions(stored: Any) -> list[Any]:
    """Returns an image's regions as a list. Version 1 stores them as a dict by number."""
    return (
        list(stored.values())
        if isinstance(stored, dict)
        else stored
        if isinstance(stored, list)
        else [stored] * bool(stored)
    )


def _read_csv(path: str) -> Labels:
    text = textfile.read_text(path, jsonfile.MOST_BYTES)
    header = _header_of(text) or jsonfile.refuse(path, f'it has no column "{_CSV_COLUMN}", as the CSV of VIA has')
    names = [name.lstrip("#") for name in header.names]
    regions: dict[str, list[Fields]] = {}
    described = set()
    for _, cells in csvfile.rows_under(header, text, path):
        row = dict(zip(names, cells, strict=False))
        name = row.pop("filename", "")
        if row.pop("file_attributes", "") not in ("", "{}"):
            described.add(name)
        regions.setdefault(name, []).extend([] if row[_CSV_COLUMN] == "{}" else [row])
    pictures = [Picture(name, shapes.shapes_of(rows, _shape_in_row)) for name, rows in regions.items()]
    return Labels(pictures, unused=["file_attributes"] * len(described))


def _shape_in_row(row: Fields) -> Shape:
    try:
        row["shape_attributes"] = json.loads(row.pop(_CSV_COLUMN))
        # VIA writes JavaScript's own word for an attribute that was never filled in.
        row["region_attributes"] = json.loads(_UNDEFINED.sub("null", row.get("region_attributes") or "{}"))
    except (RecursionError, ValueError):
        raise ValueError("its attributes are not JSON") from None
    discard(row, "file_size", "region_count", "region_id")
    return _shape(row)


def _shape(region: Fields) -> Shape:
    outline = nested(region, "shape_attributes")
    kind = outline.pop("name", "polygon")
    if kind == "rect":
        x, y, width, height = numbers(*map(outline.pop, ("x", "y", "width", "height")))
        shape = shapes.rectangle([x, y, x + width, y + height])
    elif kind in ("circle", "ellipse"):
        radii = (outline.pop("r"),) * 2 if kind == "circle" else (outline.pop("rx"), outline.pop("ry"))
        x, y, x_radius, y_radius, angle = numbers(outline.pop("cx"), outline.pop("cy"), *radii, outline.pop("theta", 0))
        shape = shapes.ellipse(x, y, x_radius, y_radius, math.degrees(angle))
    elif kind in ("polygon", "polyline"):
        xs, ys = outline.pop("all_points_x"), outline.pop("all_points_y")
        if len(xs) != len(ys):
            raise ValueError("its all_points_x and all_points_y differ in length")
        points = shapes.flat(list(zip(xs, ys, strict=True)))
        is_outline = kind == "polygon" or _is_closed(points)
        shape = shapes.polygon(points) if is_outline else Shape(flaw=NO_AREA, detail="it is an open polyline")
    else:
        shape = Shape(flaw=NO_AREA if kind == "point" else OTHER_KIND, detail=f"it is a {shapes.name_of(kind):.40}")
    shape.label = {key: _text(value) for key, value in (region.pop("region_attributes", None) or {}).items()}
    return shape


def _is_closed(points: list[float]) -> bool:
    """True if a polyline ends near its start. People outline objects with that tool too."""
    if len(points) < 8:
        return False
    x0, y0, x1, y1 = shapes.extent(points)
    return math.dist(points[:2], points[-2:]) <= math.hypot(x1 - x0, y1 - y0) / 4


def _text(value: Any) -> str:
    """Returns an attribute's value as text. That of a checkbox is a dict of its ticked options."""
    if isinstance(value, dict):
        return "+".join(sorted(option for option, is_ticked in value.items() if is_ticked))
    return shapes.name_of(value)


VIA = Format(
    id="via",
    title=_TITLE,
    suffixes=(".json", ".csv", ".tsv"),
    sniff=_sniff,
    read=_read,
    layout='a region has "shape_attributes" with a "name", such as rect or polygon, and its numbers',
    place_word="region",
)
