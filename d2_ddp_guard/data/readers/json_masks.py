"""Sums up the polygons of a large file without making a Python object of any of their numbers."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.data import Ints, Mask, Masks
from d2_ddp_guard.data.masks import copy_masks, describe_masks, enter_polygons, part_extents
from d2_ddp_guard.data.readers import jsonfile

try:
    import simdjson
except ImportError:  # it has no build for some platforms
    simdjson = None  # type: ignore[assignment]

# simdjson flattens nested lists into one buffer, so the ends of lists and objects are written in as points.
_LIST_END, _OBJECT_END = 1e300, 2e300
_SHORTEST_POLYGON = len("[[0,0,0,0,0,0]]")
_FEWEST_WORTH_SPLITTING = 16


@cache
def _parser() -> Any:
    """It keeps its buffers from piece to piece."""
    return simdjson.Parser()


def describe_json_masks(raws: Sequence[Any], crowd: Mask, path: str) -> Masks:
    """`raws` holds the JSON text of each segmentation."""
    masks = Masks.none(len(raws))
    lengths = np.fromiter(map(len, raws), np.int64, len(raws))
    absent = lengths <= len("[]")
    absent[[row for row in np.flatnonzero(absent & (lengths > 0)).tolist() if bytes(raws[row]) != b"[]"]] = False
    # Crowds are RLE, as a rule; whatever is not regular polygons is found out below in any case.
    quick = (lengths >= _SHORTEST_POLYGON) & ~crowd & (simdjson is not None)
    slow = np.flatnonzero(~quick & ~absent).tolist()
    if quick.any():
        slow += _enter(masks, raws, np.flatnonzero(quick), _parser())
    if slow:
        values = jsonfile.decode(b"[%b]" % b",".join([raws[row] for row in slow]), path)
        copy_masks(describe_masks(values, extents_of=~crowd[slow]), masks, np.array(slow))
    return masks


def _enter(masks: Masks, raws: Sequence[msgspec.Raw], rows: Ints, parser: Any) -> list[int]:
    """Enters `rows` if all are lists of even-length lists of numbers. Returns those that need the slow way."""
    text = b",2e300,2e300,".join([raws[row] for row in rows.tolist()])
    if b"{" not in text and _enter_regular(masks, text, rows, parser):
        return []
    if len(rows) < _FEWEST_WORTH_SPLITTING:
        return list(rows.tolist())
    return [row for part in np.array_split(rows, 8) for row in _enter(masks, raws, part, parser)]


def _enter_regular(masks: Masks, text: bytes, rows: Ints, parser: Any) -> bool:
    try:
        marked = b"[%b,2e300,2e300]" % text.replace(b"]", b",1e300,1e300]")
        values = np.frombuffer(parser.parse(marked).as_buffer(of_type="d"), np.float64)
    except (ValueError, TypeError, RuntimeError):
        return False
    xs, ys = values[0::2], values[1::2]
    marks = np.flatnonzero(xs >= _LIST_END)
    # A polygon of odd length puts the next mark out of step.
    if len(xs) != len(ys) or not np.array_equal(xs[marks], ys[marks]):
        return False
    points = np.diff(marks, prepend=-1) - 1
    ends_object, ends_polygon = xs[marks] == _OBJECT_END, points > 0
    ends = np.flatnonzero(ends_object)
    # Each object is polygons, then the end of their list, then its own end; nothing else is empty.
    regular = len(ends) == len(rows) == (~ends_polygon).sum() / 2 and ends[0] >= 2
    if not (
        regular and not ends_polygon[ends].any() and not ends_polygon[ends - 1].any() and ends_polygon[ends - 2].all()
    ):
        return False
    stops = marks[ends_polygon]
    extents = part_extents(xs, ys, np.stack([stops - points[ends_polygon], stops], axis=1).ravel())[0::2]
    enter_polygons(masks, rows[np.cumsum(ends_object)[ends_polygon]], 2 * points[ends_polygon], extents)
    return True
