"""Turns lists of stored values into columns. Plain values take one NumPy call; only odd ones cost a loop."""

import math
import struct
from array import array
from collections.abc import Callable, Hashable, MutableSequence, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, repeat
from numbers import Real
from typing import Any

import numpy as np

from d2_ddp_guard.data import MISSING, Floats, Ints, Mask
from d2_ddp_guard.data.geometry import MODE_INVALID, MODE_MISSING, MODES

Odd = dict[int, Any]

_FLAG_WORDS = {"false": 0, "true": 1, "": 0}
_MOST_DENSE_ID = 1 << 22
_CHUNK = 4096
"""Rows that fall back to the loop together, so that one odd value does not slow a whole file."""


def is_number(value: Any) -> bool:
    # The built-in types come first, since a test against an abstract class is slow.
    return isinstance(value, (int, float, Real)) or (
        getattr(value, "ndim", None) == 0 and isinstance(value.item(), Real)
    )


def to_float(value: Any) -> float:
    """Returns a number, or text that spells one, as a float. Anything else gives NaN."""
    if value is MISSING or value is None:  # the commonest, and `is_number` is slow to refuse them
        return math.nan
    try:
        return float(value) if isinstance(value, (str, int, float)) or is_number(value) else math.nan
    except OverflowError:
        return math.inf
    except ValueError:
        return math.nan


def as_flag(value: Any) -> float | None:
    """Returns the number that an "iscrowd" stored as text or null stands for, or None if it stands for none."""
    if value is None or (isinstance(value, str) and value.lower() in _FLAG_WORDS):
        return _FLAG_WORDS[(value or "").lower()]
    if not math.isfinite(number := to_float(value)):
        return None
    return int(number) if number.is_integer() else number


def _all_plain(values: Sequence[Any]) -> Floats | None:
    if all(issubclass(kind, (int, float)) for kind in set(map(type, values))):
        with suppress(OverflowError, struct.error):  # four times as quick as np.array
            return np.frombuffer(struct.pack(f"{len(values)}d", *values))
    return None


def numbers(values: Sequence[Any]) -> tuple[Floats, Odd]:
    """Returns a column of floats, and by row the values that are not numbers."""
    column, odd = np.full(len(values), np.nan), Odd()
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        if (plain := _all_plain(chunk)) is not None:
            column[start : start + _CHUNK] = plain
        elif set(map(type, chunk)) == {type(MISSING)}:
            odd.update(enumerate(chunk, start))
        else:
            odd |= {row: value for row, value in enumerate(chunk, start) if value is MISSING or not is_number(value)}
            column[start : start + _CHUNK] = [to_float(value) for value in chunk]
    return column, odd


def identities(values: list[Any]) -> tuple[list[Any], Odd]:
    """Returns the ids in a form that can be a dict key, and by row those that are missing or of another type."""
    if set(map(type, values)) <= {int, float, str}:
        return values, {}
    odd = {row: value for row, value in enumerate(values) if not isinstance(value, (int, float, str))}
    return [value if isinstance(value, Hashable) else repr(value) for value in values], odd


def packed(identities: list[Any]) -> MutableSequence[Any]:
    """Returns ids as an array if all are whole numbers, which takes a fifth of a list's memory."""
    with suppress(OverflowError):
        if set(map(type, identities)) <= {int}:
            return array("q", identities)
    return identities


def are_distinct(identities: Sequence[Any]) -> bool:
    if isinstance(identities, array):  # sorting is several times as quick as a set of so many
        return bool(np.diff(np.sort(identities)).all())
    return len(set(identities)) == len(identities)


def finder(keys: Sequence[Any]) -> Callable[[Sequence[Any]], Ints]:
    """Returns a function that gives the last index in `keys` of each of some values, or -1."""
    index_of = cache(lambda: {key: index for index, key in enumerate(keys)})
    # Small whole numbers, as ids nearly always are, index an array far quicker than a dict.
    dense = None
    if set(map(type, keys)) == {int} and min(keys) >= 0 and max(keys) < _MOST_DENSE_ID:
        dense = np.full(max(keys) + 1, -1, dtype=np.int32)
        dense[np.array(keys)] = np.arange(len(keys))

    def find(values: Sequence[Any]) -> Ints:
        if dense is not None:
            with suppress(struct.error, IndexError):  # not all are whole numbers in its range
                return dense[np.frombuffer(struct.pack(f"{len(values)}I", *values), np.uint32)].astype(np.int64)
        return np.fromiter(map(index_of().get, values, repeat(-1)), np.int64, len(values))

    return find


def sizes(widths: Sequence[Any], heights: Sequence[Any]) -> tuple[Floats, dict[str, Odd]]:
    """Returns the image sizes, with NaN for any that is not positive, and those that are not positive whole numbers."""
    columns, odd = [], {}
    for name, values in (("width", widths), ("height", heights)):
        column, odd[name] = numbers(values)
        usable = np.isfinite(column) & (column > 0)
        odd[name].update({row: values[row] for row in np.flatnonzero(~usable | (column != np.round(column))).tolist()})
        columns.append(np.where(usable, column, np.nan))
    return np.stack(columns, axis=1), odd


def modes(values: Sequence[Any]) -> tuple[Ints, Odd]:
    """Returns the column of box modes, and by row the values that detectron2 cannot convert."""
    column, odd = numbers(values)
    known = (column[:, None] == list(MODES)).any(axis=1)
    known[list(odd)] = False
    codes = np.where(known, column, MODE_INVALID).astype(np.int64)
    odd = {row: values[row] for row in np.flatnonzero(~known).tolist()}
    codes[[row for row, mode in odd.items() if mode is MISSING]] = MODE_MISSING
    return codes, odd


def crowds(values: Sequence[Any]) -> tuple[Mask, Mask, Odd]:
    """Returns the objects that detectron2 takes for crowds, those with no flag, and the flags that it misreads."""
    flagless = np.zeros(len(values), dtype=bool)
    if (plain := _all_plain(values)) is not None:
        return plain != 0, flagless, {}
    if type(MISSING) in set(map(type, values)):
        flagless = np.array([value is MISSING for value in values])
        values = [0 if value is MISSING else value for value in values]
    column, odd = numbers(values)
    crowd = column != 0
    crowd[list(odd)] = True
    return crowd, flagless, {row: value for row, value in odd.items() if to_float(value) != 1}


def boxes(values: Sequence[Any], rotated: Mask) -> tuple[Floats, Odd]:
    """Returns the column of boxes, and by row those of a wrong shape or type.

    None inside a box counts as not finite.
    """
    column, odd = np.full((len(values), 4), np.nan), {}
    for start in range(0, len(values), _CHUNK):
        chunk, angles = values[start : start + _CHUNK], rotated[start : start + _CHUNK]
        regular = set(map(type, chunk)) <= {list, tuple} and set(map(len, chunk)) == {4} and not angles.any()
        plain = _all_plain(list(chain.from_iterable(chunk))) if regular else None
        if plain is not None:
            column[start : start + _CHUNK] = plain.reshape(-1, 4)
            continue
        for row, (box, has_angle) in enumerate(zip(chunk, angles.tolist(), strict=True), start):
            items = box.tolist() if hasattr(box, "tolist") else box
            fits = isinstance(items, (list, tuple)) and len(items) == 4 + has_angle
            if not fits or not all(item is None or is_number(item) for item in items):
                odd[row] = box
            if fits and (not has_angle or math.isfinite(to_float(items[4]))):
                column[row] = [to_float(item) for item in items[:4]]
    return column, odd


def keypoints(values: Sequence[Any]) -> Ints:
    """Returns three rows of counts, with a column for each object.

    They are its numbers (-1 if not all are finite), its labelled points, and those of them beyond the first pixel.
    """
    counts = np.zeros((3, len(values)), dtype=np.int64)
    if (kinds := set(map(type, values))) == {type(None)}:
        return counts
    if kinds == {list} and len(set(map(len, values))) == 1 and len(values[0]) % 3 == 0:
        plain = _all_plain(list(chain.from_iterable(values)))
        if plain is not None and np.abs(plain).max(initial=0) < 2**63:
            x, y, visibility = plain.reshape(len(values), len(values[0]) // 3, 3).transpose(2, 0, 1)
            in_pixels = (visibility > 0) & (np.maximum(x, y) > 1.05)
            counts[0], counts[1], counts[2] = len(values[0]), (visibility > 0).sum(axis=1), in_pixels.sum(axis=1)
            return counts
    for row, points in enumerate(values):
        if points is MISSING or points is None:
            continue
        try:
            flat = np.asarray(points).reshape(-1)
        except (ValueError, TypeError):
            flat = np.array([None])
        if flat.dtype.kind in "biuf" and np.isfinite(flat).all():
            labelled = np.flatnonzero(flat[2::3] > 0) * 3
            counts[:, row] = len(flat), len(labelled), (np.maximum(flat[labelled], flat[labelled + 1]) > 1.05).sum()
        else:
            counts[0, row] = -1
    return counts
