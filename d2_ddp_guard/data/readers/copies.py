"""Finds the CSV and COCO files that only repeat the labels of the Pascal VOC files beside them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data.readers.coco import read_coco
from d2_ddp_guard.data.readers.folders import stem_of
from d2_ddp_guard.data.readers.image_index import key_of_name
from d2_ddp_guard.data.readers.shapes import Hints
from d2_ddp_guard.data.readers.tabular import CSV
from d2_ddp_guard.data.readers.voc import VOC

# Converters round, and some take 1 from VOC's coordinates.
_MOST_PIXELS_APART = 2

_Objects = list[tuple[set[str], Sequence[float]]]
"""The names under which each object's class is known, and its corners."""


def copies_of(voc_files: Sequence[str], tables: Sequence[str], coco_files: Sequence[str]) -> dict[str, list[str]]:
    """Returns each table or COCO file that is a copy, with the VOC files that it repeats."""
    originals = defaultdict(list)
    for path in voc_files:
        with suppress(GuardError):
            (picture,) = VOC.read(path, Hints()).pictures
            objects = [({str(shape.label).strip()}, shape.box) for shape in picture.shapes if shape.flaw is None]
            for key in dict.fromkeys(map(key_of_name, (stem_of(path), picture.name))):
                originals[key].append((path, objects))
    copies = {}
    for path in (*tables, *coco_files):
        with suppress(GuardError):
            repeated = []
            for name, objects in _in_table(path) if path in tables else _in_coco(path):
                alike = [file for file, original in originals.get(key_of_name(name), ()) if _agree(objects, original)]
                if objects and not alike:
                    break
                repeated += alike[:1]
            else:
                copies[path] = repeated
    return copies


def _in_table(path: str) -> Iterator[tuple[str, _Objects]]:
    labels = CSV.read(path, Hints())
    assert labels.reading is not None
    for picture in labels.pictures:
        shapes = [shape for shape in picture.shapes if shape.flaw is None]
        corners = labels.reading.to_corners(np.reshape([shape.box for shape in shapes], (-1, 4))).tolist()
        names = [set(shape.label.values()) if isinstance(shape.label, Mapping) else set() for shape in shapes]
        yield picture.name, list(zip(names, corners, strict=True))


def _in_coco(path: str) -> Iterator[tuple[str, _Objects]]:
    table = read_coco(path)
    objects: list[_Objects] = [[] for _ in table.file_names]
    for image, category, corners in zip(table.image, table.categories, table.corners.tolist(), strict=True):
        name = (table.class_names or ())[int(category)] if np.isfinite(category) else ""
        objects[image].append(({str(name).strip()}, corners))
    return zip((name or "" for name in table.file_names), objects, strict=True)


def _agree(copied: _Objects, original: _Objects) -> bool:
    """True if each copied object has an original of its own, and none is left over. A table may have no classes."""
    left = list(original)
    for names, corners in copied:
        match = next((each for each in left if (not names or names & each[0]) and _are_near(corners, each[1])), None)
        if match is None:
            return False
        left.remove(match)
    return not left


def _are_near(first: Sequence[float], second: Sequence[float]) -> bool:
    return all(abs(one - other) <= _MOST_PIXELS_APART for one, other in zip(first, second, strict=True))
