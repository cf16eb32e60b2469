"""Sums up segmentations in columns, from Python values or straight from the text of a large file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import chain, compress
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.data import MISSING, Floats, Ints, Mask, MaskKind, Masks
from d2_ddp_guard.data.columns import is_number
from d2_ddp_guard.data.geometry import across
from d2_ddp_guard.data.readers import json_numbers, jsonfile

FEWEST_NUMBERS = 6
# simdjson flattens nested lists into one buffer, so the ends of lists and objects are written in as points.
_LIST_END, _OBJECT_END = 1e300, 2e300
_SHORTEST_POLYGON = len("[[0,0,0,0,0,0]]")
_FEWEST_WORTH_SPLITTING = 16


def describe_masks(segmentations: Sequence[Any], extents_of: Any = None) -> Masks:
    """Summarises segmentations that are Python values.

    `extents_of` may mark the rows whose RLE is worth decoding for its extent; the default is all.
    """
    masks = Masks.none(len(segmentations))
    rows, parts = [], []
    for row, stored in enumerate(segmentations):
        if stored is None:
            continue
        if not isinstance(stored, list) and isinstance(stored, Mapping) and stored:
            _describe_rle(masks, row, stored, extents_of is None or extents_of[row])
        elif not isinstance(stored, list):
            is_empty = stored is MISSING or (isinstance(stored, (str, dict)) and not stored)
            masks.kind[row] = MaskKind.NONE if is_empty else MaskKind.ODD
        elif all(isinstance(part, (list, tuple, np.ndarray)) for part in stored):
            rows += [row] * len(stored)
            parts += [part.ravel().tolist() if isinstance(part, np.ndarray) else part for part in stored]
        else:
            masks.kind[row] = MaskKind.FLAT if all(map(is_number, stored)) else MaskKind.ODD
    if parts:
        _describe_polygons(masks, np.array(rows), parts)
    return masks


def _describe_polygons(masks: Masks, rows: Ints, parts: list[Any]) -> None:
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    usable = (lengths >= FEWEST_NUMBERS) & (lengths % 2 == 0)
    values = _as_floats(list(chain.from_iterable(compress(parts, usable))))
    odd = np.zeros(len(parts), dtype=bool)
    if values is None:
        odd = usable & [_as_floats(list(part)) is None for part in parts]
        usable &= ~odd
        values = _as_floats(list(chain.from_iterable(compress(parts, usable))))
    assert values is not None
    extents = np.full((len(parts), 4), np.nan)
    if usable.any():
        starts = (np.cumsum(lengths[usable]) - lengths[usable]) // 2
        extents[usable] = _part_extents(values[0::2], values[1::2], starts)
    _enter_polygons(masks, rows, lengths, extents)
    masks.kind[rows[odd]] = MaskKind.ODD


def _as_floats(values: list[Any]) -> Floats | None:
    with suppress(ValueError, TypeError):
        if (array := np.array(values)).ndim == 1 and array.dtype.kind in "biuf":
            return array.astype(np.float64, copy=False)
    return None


def _part_extents(xs: Floats, ys: Floats, cuts: Ints) -> Floats:
    """Returns the XYXY extent of the points from each cut to the next."""
    return np.array([extreme.reduceat(axis, cuts) for extreme in (np.minimum, np.maximum) for axis in (xs, ys)]).T


def _enter_polygons(masks: Masks, rows: Ints, lengths: Ints, extents: Floats) -> None:
    """Writes the facts of some polygons into `masks`.

    Each argument has an entry for each polygon. `rows` ascends, and says whose it is.
    """
    good = (lengths >= FEWEST_NUMBERS) & (lengths % 2 == 0)
    starts = np.flatnonzero(_gaps_in(rows))
    objects, finite = rows[starts], across(np.logical_and, np.isfinite(extents))
    extents = np.where((good & finite)[:, None], extents, np.nan)
    masks.kind[objects] = MaskKind.POLYGONS
    masks.first_part[objects] = lengths[starts]
    masks.good_parts[objects] = np.add.reduceat(good.astype(np.int64), starts)
    masks.bad_parts[objects] = np.add.reduceat((~good).astype(np.int64), starts)
    masks.not_finite[objects] = np.logical_or.reduceat(good & ~finite, starts)
    for column, extreme in enumerate((np.fmin, np.fmin, np.fmax, np.fmax)):
        masks.extents[objects, column] = extreme.reduceat(extents[:, column], starts)


def _gaps_in(ascending: Ints) -> Ints:
    """Returns `np.diff(ascending, prepend=-1)`, without that function's overhead, which is paid for each piece."""
    return ascending - np.concatenate(([-1], ascending[:-1]))


def _describe_rle(masks: Masks, row: int, rle: Mapping[str, Any], wants_extent: bool) -> None:
    try:
        height, width = (int(side) for side in rle["size"] if is_number(side))
        counts = rle["counts"]
        runs = runs_of(counts)
        if runs.ndim != 1 or not (0 < height < 2**31 and 0 < width < 2**31):
            raise ValueError
    except (ValueError, TypeError, KeyError, OverflowError):
        masks.kind[row] = MaskKind.DAMAGED_RLE if "size" in rle and "counts" in rle else MaskKind.ODD
        return
    masks.kind[row] = MaskKind.UNCOMPRESSED_RLE if isinstance(counts, list) else MaskKind.RLE
    total = int(runs.sum()) if (runs >= 0).all() else -1
    masks.rle_shapes[row] = (width, height, total)
    if wants_extent and total == height * width < 2**32:  # pycocotools misreads any other runs silently
        from pycocotools import mask as coco_mask

        uncompressed: Any = {"size": [height, width], "counts": runs}
        x, y, box_width, box_height = coco_mask.toBbox(coco_mask.frPyObjects(uncompressed, height, width))
        masks.extents[row] = x, y, x + box_width, y + box_height


def runs_of(counts: Any) -> Ints:
    """Returns the runs of an RLE, which pycocotools does not expose.

    Compressed, they are signed numbers in groups of five bits, each from the fourth on relative to the one two before
    it.
    """
    if isinstance(counts, list):
        return np.array(counts, dtype=np.int64)
    if not isinstance(counts, (str, bytes)):
        raise TypeError
    codes = np.frombuffer(counts.encode("ascii") if isinstance(counts, str) else counts, np.uint8).astype(np.int64) - 48
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.concatenate([[0], ends[:-1] + 1])
    groups = ends - starts + 1
    if groups.max() > 12:
        raise ValueError
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - np.repeat(starts, groups)), starts)
    runs -= np.where(codes[ends] & 16, 1 << 5 * groups, 0)
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return np.asarray(runs)


def _copy_masks(source: Masks, target: Masks, rows: Ints) -> None:
    """Copies row i of `source` to row `rows[i]` of `target`."""
    for column in fields(Masks)[:-1]:
        getattr(target, column.name)[rows] = getattr(source, column.name)
    target.rle_shapes.update({int(rows[row]): shape for row, shape in source.rle_shapes.items()})


def join_masks(parts: Sequence[Masks]) -> Masks:
    joined: list[Any] = [np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(Masks)[:-1]]
    whole, start = Masks(*joined), 0
    for part in parts:
        whole.rle_shapes.update({start + row: shape for row, shape in part.rle_shapes.items()})
        start += len(part.kind)
    return whole


def describe_json_masks(raws: Sequence[Any], crowd: Mask, path: str) -> Masks:
    """Summarises segmentations from their JSON text, with no Python object for any number of a regular polygon."""
    masks = Masks.none(len(raws))
    lengths = np.fromiter(map(len, raws), np.int64, len(raws))
    absent = lengths <= len("[]")
    absent[[row for row in np.flatnonzero(absent & (lengths > 0)).tolist() if bytes(raws[row]) != b"[]"]] = False
    # Crowds are RLE, as a rule; whatever is not regular polygons is found out below in any case.
    quick = (lengths >= _SHORTEST_POLYGON) & ~crowd & json_numbers.is_available()
    slow = np.flatnonzero(~quick & ~absent).tolist()
    if quick.any():
        slow += _enter(masks, raws, np.flatnonzero(quick))
    if slow:
        values = jsonfile.decode(b"[%b]" % b",".join([raws[row] for row in slow]), path)
        _copy_masks(describe_masks(values, extents_of=~crowd[slow]), masks, np.array(slow))
    return masks


def _enter(masks: Masks, raws: Sequence[msgspec.Raw], rows: Ints) -> list[int]:
    """Enters `rows` if all are lists of even-length lists of numbers. Returns those that need the slow way."""
    text = b",2e300,2e300,".join(raws if len(rows) == len(raws) else [raws[row] for row in rows.tolist()])
    if b"{" not in text and _enter_regular(masks, text, rows):
        return []
    if len(rows) < _FEWEST_WORTH_SPLITTING:
        return list(rows.tolist())
    return [row for part in np.array_split(rows, 8) for row in _enter(masks, raws, part)]


def _enter_regular(masks: Masks, text: bytes, rows: Ints) -> bool:
    values = json_numbers.flattened(b"[%b,2e300,2e300]" % text.replace(b"]", b",1e300,1e300]"))
    if values is None:
        return False
    xs, ys = values[0::2], values[1::2]
    marks = np.flatnonzero(xs >= _LIST_END)
    # A polygon of odd length puts the next mark out of step.
    if len(xs) != len(ys) or not np.array_equal(xs[marks], ys[marks]):
        return False
    points = _gaps_in(marks) - 1
    ends_object, ends_polygon = xs[marks] == _OBJECT_END, points > 0
    ends = np.flatnonzero(ends_object)
    # Each object is polygons, then the end of their list, then its own end; nothing else is empty.
    regular = len(ends) == len(rows) == (~ends_polygon).sum() / 2 and ends[0] >= 2
    if not regular or ends_polygon[ends].any() or ends_polygon[ends - 1].any() or not ends_polygon[ends - 2].all():
        return False
    stops, points = marks[ends_polygon], points[ends_polygon]
    # A mark that repeats the point before it changes no extent.
    pairs = values.view(np.complex128)
    pairs[marks] = pairs[stops - 1][np.cumsum(ends_polygon) - 1]
    extents = _part_extents(xs, ys, stops - points)
    _enter_polygons(masks, rows[np.cumsum(ends_object)[ends_polygon]], 2 * points, extents)
    return True
