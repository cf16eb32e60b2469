"""Reads the annotations of a COCO file into columns, a piece at a time, so that each stays in the processor's cache."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data import MISSING, Masks, columns
from d2_ddp_guard.data.geometry import MODE_MISSING
from d2_ddp_guard.data.masks import describe_masks
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.readers.json_masks import describe_json_masks

_BYTES_AT_A_TIME = 1 << 19
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")


class _Annotation(msgspec.Struct, gc=False):
    id: Any = MISSING
    image_id: Any = MISSING
    category_id: Any = MISSING
    bbox: Any = MISSING
    area: Any = MISSING
    iscrowd: Any = MISSING
    ignore: Any = 0
    bbox_mode: Any = MISSING
    num_keypoints: Any = MISSING
    segmentation: Any = None
    keypoints: Any = None
    segments_info: "list[_Annotation] | None" = None


class _RawAnnotation(_Annotation, gc=False):
    segmentation: msgspec.Raw = msgspec.Raw(b"")


def column_of(entries: Sequence[Any], key: str) -> list[Any]:
    return list(map(attrgetter(key), entries))


class Objects:
    """The annotations that belong to an image."""

    def __init__(self) -> None:
        self.panoptic = False
        self.ids: list[Any] = []
        self.category_ids: list[Any] = []
        self.masks: list[Masks] = []
        self.strays: list[tuple[Any, Any]] = []
        self.odd: dict[str, columns.Odd] = defaultdict(dict)
        self._pieces: dict[str, list[Any]] = defaultdict(list)

    @classmethod
    def read(cls, stored: Any, image_ids: Sequence[Any], stuff: Sequence[Any], path: str) -> "Objects":
        """`stored` is JSON or its value. `stuff` holds the category ids of which a panoptic file has no objects."""
        objects, find_images = cls(), columns.finder(image_ids)
        for annotations in _pieces_of(stored, path):
            objects.panoptic |= bool(annotations) and annotations[0].segments_info is not None
            if objects.panoptic:
                annotations = [
                    msgspec.structs.replace(segment, image_id=entry.image_id)
                    for entry in annotations
                    for segment in entry.segments_info or ()
                    if segment.category_id not in stuff
                ]
            references, _ = columns.identities(column_of(annotations, "image_id"))
            image = find_images(references)
            if (image < 0).any():
                objects.strays += [(annotations[row].id, references[row]) for row in np.flatnonzero(image < 0).tolist()]
                annotations = [annotations[row] for row in np.flatnonzero(image >= 0).tolist()]
            objects._add(annotations, image[image >= 0], path)
        return objects

    def joined(self, name: str) -> Any:
        return np.concatenate(self._pieces.pop(name))

    def _add(self, annotations: list[_Annotation], image: Any, path: str) -> None:
        count, odd = len(annotations), {}
        ids, odd["id"] = columns.identities(column_of(annotations, "id"))
        boxes, odd["bbox"] = columns.boxes(column_of(annotations, "bbox"), np.zeros(count, dtype=bool))
        crowd, flagless, odd["iscrowd"] = columns.crowds(column_of(annotations, "iscrowd"))
        areas, odd["area"] = columns.numbers(column_of(annotations, "area"))
        ignored, modes, points = (column_of(annotations, key) for key in ("ignore", "bbox_mode", "keypoints"))
        odd["ignore"] = (
            {} if ignored.count(0) == count else {row: each for row, each in enumerate(ignored) if each != 0}
        )
        numbers, visible = np.zeros((2, count), dtype=np.int64)
        uncounted = np.zeros(count, dtype=bool)
        if points.count(None) < count:
            numbers, visible = columns.keypoints(points)
            uncounted = np.array([each.num_keypoints is MISSING for each in annotations])
        piece = {
            "image": image,
            "boxes": boxes,
            "crowd": crowd,
            "flagless": flagless,
            "areas": areas,
            "modes": np.full(count, MODE_MISSING) if modes.count(MISSING) == count else columns.modes(modes)[0],
            "keypoint_numbers": numbers,
            "keypoints_visible": visible,
            "uncounted": uncounted,
        }
        for name, values in piece.items():
            self._pieces[name].append(values)
        for name, rows in odd.items():
            self.odd[name].update({len(self.ids) + row: value for row, value in rows.items()})
        masks = column_of(annotations, "segmentation")
        is_raw = count and isinstance(masks[0], msgspec.Raw)
        self.masks.append(
            describe_json_masks(masks, crowd, path) if is_raw else describe_masks(masks, extents_of=~crowd)
        )
        self.ids += ids
        self.category_ids += columns.identities(column_of(annotations, "category_id"))[0]


def _pieces_of(stored: Any, path: str) -> Iterator[list[_Annotation]]:
    """A cut is a guess. One inside a string or a nested list leaves a piece that does not parse."""
    if isinstance(stored, list):
        yield msgspec.convert(stored, list[_Annotation])
        return
    if not isinstance(stored, (memoryview, msgspec.Raw)) or (text := memoryview(stored))[:1] != b"[":
        raise msgspec.ValidationError('"annotations" is not a list')

    def parse(start: int, end: int) -> Any:
        return jsonfile.decode(b"".join([b"[", text[start:end], b"]"]), path, list[_Annotation], list[_RawAnnotation])

    start, reach = 1, _BYTES_AT_A_TIME
    while cut := _BETWEEN_OBJECTS.search(text, start + reach):
        try:
            yield parse(start, cut.start() + 1)
            start, reach = cut.end() - 1, _BYTES_AT_A_TIME
        except (GuardError, msgspec.ValidationError):
            reach *= 2
    yield parse(start, -1)
