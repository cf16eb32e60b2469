"""Reads a COCO file's annotations into columns a piece at a time, so that each stays in the processor's cache."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableSequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import msgspec
import numpy as np

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data import MISSING, Ints, Masks, columns
from d2_ddp_guard.data.columns import Odd
from d2_ddp_guard.data.geometry import MODE_MISSING
from d2_ddp_guard.data.progress import progress_bar
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.readers.json_numbers import json_boxes
from d2_ddp_guard.data.readers.masks import describe_json_masks, describe_masks
from d2_ddp_guard.data.readers.stretches import Text, find
from d2_ddp_guard.runtime import cores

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
    attributes: Any = None
    file_name: Any = None
    segments_info: "list[_Annotation] | None" = None


class _RawAnnotation(_Annotation, gc=False):
    bbox: msgspec.Raw = msgspec.Raw(b"")
    segmentation: msgspec.Raw = msgspec.Raw(b"")


@dataclass
class Objects:
    """Holds the annotations that belong to some image, as columns."""

    ids: MutableSequence[Any]
    columns: dict[str, Any]
    """Under the names of a table's columns, or of the fields whose absence they mark."""
    masks: Masks
    odd: dict[str, Odd]
    strays: list[tuple[Any, Any]] = field(default_factory=list)
    labels: dict[int, tuple[Any, list[Any]]] = field(default_factory=dict)
    """Of a panoptic file, by image: the name of its label image, and the ids of its segments."""


class JsonListBody(NamedTuple):
    """Marks the text between the brackets of a JSON list."""

    text: Text
    start: int
    end: int


def decode_stretch(data: bytes, path: str, kind: Any, raw_kind: Any) -> Any:
    """Parses a stretch of a file whose bytes have not been validated. Raises as `jsonfile.decode` does."""
    if not data.isascii():
        jsonfile.decode_text(data, path)  # the parser would not notice bad bytes in a field that it skips
    return jsonfile.decode(data, path, kind, raw_kind)


class ObjectReader:
    """Turns a COCO file's annotations into `Objects`."""

    def __init__(self, images: list[Any], classes: list[Any], things: list[Any], stuff: list[Any], path: str) -> None:
        """Takes lists of ids. The classes of a panoptic file are its `things`, and its `stuff` makes no objects."""
        self._find_images, self._find_classes, self._find_things = map(columns.finder, (images, classes, things))
        self._stuff, self._path = stuff, path

    def read(self, stored: Any) -> Objects:
        """Reads annotations that are given as a `JsonListBody`, as raw JSON or as a parsed list."""
        if isinstance(stored, JsonListBody):
            return _joined(self._pieces_of(*stored))
        if isinstance(stored, list):
            return _joined([self._objects_of(msgspec.convert(stored, list[_Annotation]))])
        if not isinstance(stored, msgspec.Raw) or (text := memoryview(stored))[:1] != b"[":
            raise msgspec.ValidationError('"annotations" is not a list')
        return _joined(self._pieces_of(text, 1, len(text) - 1))

    def _pieces_of(self, text: Text, start: int, end: int) -> Iterator[Objects]:
        """Yields the annotations in pieces, which are cut where one object seems to end.

        A cut inside a string or a nested list leaves a piece that does not parse, and that piece is joined to the next.
        """
        starts, ends = [start], []
        while cut := find(text, _BETWEEN_OBJECTS, starts[-1] + _BYTES_AT_A_TIME, end):
            starts.append(cut[1] - 1)
            ends.append(cut[0] + 1)
        ends.append(end)

        def parse(first: int, last: int) -> Objects:
            piece = b"".join([b"[", text[starts[first] : ends[last]], b"]"])
            return self._objects_of(decode_stretch(piece, self._path, list[_Annotation], list[_RawAnnotation]))

        def attempt(first: int, last: int) -> Objects | None:
            try:
                return parse(first, last)
            except (GuardError, msgspec.ValidationError):
                return None

        unread = 0
        with progress_bar("reading COCO", end - start, "B") as advance:
            for index, objects in enumerate(cores.in_order(lambda each: attempt(each, each), len(starts))):
                advance(ends[index] - starts[index])
                if index > unread:  # it starts at a wrong cut; ever longer reaches keep the work linear
                    objects = attempt(unread, index) if (index - unread).bit_count() == 1 else None
                if objects is not None:
                    unread = index + 1
                    yield objects
        if unread < len(starts):
            yield parse(unread, -1)

    def _objects_of(self, annotations: list[_Annotation]) -> Objects:
        labels, strays = {}, []
        if 2 * [each.segments_info for each in annotations].count(None) < len(annotations):
            for image, entry in zip(self._images_of(annotations)[0].tolist(), annotations, strict=True):
                labels[image] = entry.file_name, [each.id for each in entry.segments_info or ()]
            things = [(s, a) for a in annotations for s in a.segments_info or () if s.category_id not in self._stuff]
            annotations = [msgspec.structs.replace(thing, image_id=entry.image_id) for thing, entry in things]
        images, references = self._images_of(annotations)
        if (images < 0).any():
            strays = [(annotations[row].id, references[row]) for row in np.flatnonzero(images < 0).tolist()]
            annotations = [annotations[row] for row in np.flatnonzero(images >= 0).tolist()]
        objects = self._columns_of(
            annotations, images[images >= 0], self._find_things if labels else self._find_classes
        )
        objects.strays, objects.labels = strays, labels
        return objects

    def _images_of(self, annotations: list[_Annotation]) -> tuple[Ints, list[Any]]:
        references, _ = columns.identities([each.image_id for each in annotations])
        return self._find_images(references), references

    def _columns_of(self, annotations: list[_Annotation], images: Ints, find_classes: Any) -> Objects:
        count, odd = len(annotations), {}
        ids, odd["id"] = columns.identities([each.id for each in annotations])
        is_raw = bool(count) and isinstance(annotations[0], _RawAnnotation)
        stored = [each.bbox for each in annotations]
        boxes, odd["bbox"] = json_boxes(stored, self._path) if is_raw else columns.boxes(stored, np.zeros(count, bool))
        crowd, flagless, odd["iscrowd"] = columns.crowds([each.iscrowd for each in annotations])
        areas, odd["area"] = columns.numbers([each.area for each in annotations])
        category_ids, _ = columns.identities([each.category_id for each in annotations])
        classes = find_classes(category_ids)
        odd["category_id"] = {row: category_ids[row] for row in np.flatnonzero(classes < 0).tolist()}
        ignored = [each.ignore for each in annotations]
        odd["ignore"] = {} if ignored.count(0) == count else {row: on for row, on in enumerate(ignored) if on != 0}
        if (attributes := [each.attributes for each in annotations]).count(None) < count:
            angles = {row: each.get("rotation") for row, each in enumerate(attributes) if isinstance(each, dict)}
            odd["rotation"] = {row: angle for row, angle in angles.items() if columns.to_float(angle) % 180 > 0}
        made = {"image": images, "boxes": boxes, "crowd": crowd, "iscrowd": flagless, "areas": areas}
        made["categories"] = np.where(classes < 0, np.nan, classes)
        if (modes := [each.bbox_mode for each in annotations]).count(MISSING) < count:
            made["ignored_modes"] = columns.modes(modes)[0]
        if (points := [each.keypoints for each in annotations]).count(None) < count:
            made["keypoint_numbers"], made["keypoints_visible"], made["keypoints_in_pixels"] = columns.keypoints(points)
        if (numbers := [each.num_keypoints for each in annotations]).count(MISSING) < count:
            made["num_keypoints"] = np.array([each is MISSING for each in numbers])
        stored = [each.segmentation for each in annotations]
        masks = describe_json_masks(stored, crowd, self._path) if is_raw else describe_masks(stored, ~crowd)
        return Objects(columns.packed(ids), made, masks, odd)


# What a piece leaves out if none of its objects has the field.
_DEFAULTS: dict[str, Any] = {
    "ignored_modes": np.int64(MODE_MISSING),
    "num_keypoints": True,
    **dict.fromkeys(("keypoint_numbers", "keypoints_visible", "keypoints_in_pixels"), np.int64(0)),
}


def _joined(pieces: Iterable[Objects]) -> Objects:
    """Joins the pieces, and frees each before the next one is read."""
    whole, shapes = Objects(columns.packed([]), {}, Masks.none(0), {}), dict[int, Any]()
    grown, of_masks = defaultdict[str, _Column](_Column), defaultdict[str, _Column](_Column)
    for piece in pieces:
        start, count = len(whole.ids), len(piece.ids)
        for name in (_DEFAULTS.keys() & piece.columns.keys()) - grown.keys():
            grown[name].add(np.full(start, _DEFAULTS[name]))
        for name in {*piece.columns, *grown}:
            grown[name].add(piece.columns[name] if name in piece.columns else np.full(count, _DEFAULTS[name]))
        for each in fields(Masks)[:-1]:
            of_masks[each.name].add(getattr(piece.masks, each.name))
        shapes |= {start + row: shape for row, shape in piece.masks.rle_shapes.items()}
        for name, rows in piece.odd.items():
            whole.odd.setdefault(name, {}).update({start + row: value for row, value in rows.items()})
        if isinstance(piece.ids, list) and not isinstance(whole.ids, list):
            whole.ids = list(whole.ids)
        whole.ids.extend(piece.ids)
        whole.strays += piece.strays
        whole.labels |= piece.labels
    whole.columns = {name: np.broadcast_to(value, len(whole.ids)) for name, value in _DEFAULTS.items()}
    has_keypoints = "keypoint_numbers" in grown
    whole.columns |= {name: grown.pop(name).array() for name in list(grown)}
    whole.columns["num_keypoints"] = whole.columns["num_keypoints"] & has_keypoints  # only then is it needed
    whole.masks = Masks(**{name: column.array() for name, column in of_masks.items()}, rle_shapes=shapes)
    return whole


class _Column:
    """Grows a column in place, since joining arrays would hold each number twice."""

    def __init__(self) -> None:
        self._bytes, self._last = bytearray(), np.empty(0)

    def add(self, rows: Any) -> None:
        self._bytes += rows.tobytes()
        self._last = rows

    def array(self) -> Any:
        # NumPy is several times quicker on boxes whose every coordinate lies in one stretch of memory.
        return np.asfortranarray(np.frombuffer(self._bytes, self._last.dtype).reshape(-1, *self._last.shape[1:]))
