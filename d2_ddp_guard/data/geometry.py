"""Does box arithmetic on columns, and defines the ways in which four numbers can be read as a box."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The values of detectron2's BoxMode that it can convert, and two of our own.
XYXY, XYWH, XYWHA = 0, 1, 4
MODE_MISSING, MODE_INVALID = -1, -2
MODES = (XYXY, XYWH, XYWHA)

ROUNDING_PIXELS = 1.0
"""A box may leave its image by this much: annotation tools round."""


def _from_corner_and_size(boxes: Floats) -> Floats:
    xyxy = boxes.copy(order="K")
    xyxy[:, 2:] += boxes[:, :2]
    return xyxy


def _from_centre_and_size(boxes: Floats) -> Floats:
    return np.concatenate([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], axis=1)


@dataclass(frozen=True)
class BoxReading:
    """Describes one way to read four numbers as a box, such as XYWH."""

    name: str
    layout: str
    to_corners: Callable[[Floats], Floats]
    as_xywh: str
    """The conversion, for a person to apply."""
    swaps_axes: bool = False


AS_XYXY = BoxReading("XYXY", "[x0, y0, x1, y1]", lambda boxes: boxes, "[x0, y0, x1 - x0, y1 - y0]")
AS_XYWH = BoxReading("XYWH", "[x, y, w, h]", _from_corner_and_size, "[x, y, w, h]")
AS_CENTRED = BoxReading("centre-based", "[cx, cy, w, h]", _from_centre_and_size, "[cx - w/2, cy - h/2, w, h]")
READING_OF_MODE = {XYXY: AS_XYXY, XYWH: AS_XYWH}

# The commoner first: a tie goes to the earlier one.
READINGS = (
    AS_XYXY,
    AS_XYWH,
    AS_CENTRED,
    BoxReading("YXYX", "[y0, x0, y1, x1]", lambda b: b[:, [1, 0, 3, 2]], "[x0, y0, x1 - x0, y1 - y0]", True),
    BoxReading("YXHW", "[y, x, h, w]", lambda b: _from_corner_and_size(b[:, [1, 0, 3, 2]]), "[x, y, w, h]", True),
    BoxReading("XXYY", "[x0, x1, y0, y1]", lambda b: b[:, [0, 2, 1, 3]], AS_XYXY.as_xywh),
    BoxReading("XYXY with swapped corners", "[x1, y1, x0, y0]", lambda b: b[:, [2, 3, 0, 1]], AS_XYXY.as_xywh),
    BoxReading("XYHW", "[x, y, h, w]", lambda b: _from_corner_and_size(b[:, [0, 1, 3, 2]]), "[x, y, w, h]"),
)
BOX_FORMATS = {"xywh": AS_XYWH, "xyxy": AS_XYXY, "cxcywh": AS_CENTRED, "yxyx": READINGS[3], "yxhw": READINGS[4]}
"""The readings that `d2-guard fix --box-format` can state."""


def corners(boxes: Floats, modes: Ints) -> Floats:
    readings = [(reading, modes == mode) for mode, reading in (*READING_OF_MODE.items(), (XYWHA, AS_CENTRED))]
    with np.errstate(invalid="ignore", over="ignore"):
        if only := next((reading for reading, rows in readings if rows.all()), None):
            return only.to_corners(boxes)
        result = np.full_like(boxes, np.nan)
        for reading, rows in readings:
            result[rows] = reading.to_corners(boxes[rows])
    return result


def across(combine: np.ufunc, columns: NDArray[Any]) -> NDArray[Any]:
    """Returns `combine.reduce(columns, axis=1)`, which NumPy computes many times slower for so short an axis."""
    return np.asarray(reduce(combine, columns.T))


def sides(xyxy: Floats) -> Floats:
    return xyxy[:, 2:] - xyxy[:, :2]


def overflow(xyxy: Floats, image_sizes: Floats) -> Floats:
    """Returns the pixels by which each box leaves its image, along x and y, or NaN where the size is unknown."""
    return np.maximum(-xyxy[:, :2], xyxy[:, 2:] - image_sizes)


def shared_area(first: Floats, second: Floats) -> Floats:
    shared = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    return across(np.multiply, shared.clip(min=0))


def pairs_within(first: Ints, second: Ints) -> tuple[Ints, Ints]:
    """Returns the indices of every pair of equal values, such as the objects of one image. `second` must ascend."""
    starts, ends = np.searchsorted(second, first), np.searchsorted(second, first, side="right")
    left = np.repeat(np.arange(len(first)), ends - starts)
    return left, starts[left] + np.arange(len(left)) - np.searchsorted(left, left)


def paired_iou(first: Floats, second: Floats) -> Floats:
    """Returns the IoU of each row of `first` with the same row of `second`. An inverted box overlaps nothing."""
    intersection = shared_area(first, second)
    union = sum(across(np.multiply, sides(each).clip(min=0)) for each in (first, second)) - intersection
    return np.divide(intersection, union, out=np.zeros_like(union), where=union > 0)
