"""Clears a sound record in a few microseconds, since the mapper looks at every one. The rules judge the rest."""

from typing import Any

from d2_ddp_guard.data import ROUNDING_PIXELS, XYWH, XYXY

_NUMBERS = (int, float)
_LARGEST_FRACTION = 1.05


def is_plainly_sound(record: Any, classes: float) -> bool:
    """True only for a record in which no rule about boxes or class ids would find anything."""
    try:
        width, height = record["width"], record["height"]
        if type(width) is not int or type(height) is not int or type(record["annotations"]) is not list:
            return False
        right, bottom = width + ROUNDING_PIXELS, height + ROUNDING_PIXELS
        for each in record["annotations"]:
            box, mode, category = each["bbox"], each["bbox_mode"], each["category_id"]
            if type(box) is not list or type(category) is not int or not 0 <= category < classes:
                return False
            x0, y0, x1, y1 = box
            if not (type(x0) in _NUMBERS and type(y0) in _NUMBERS and type(x1) in _NUMBERS and type(y1) in _NUMBERS):
                return False
            if max(box) <= _LARGEST_FRACTION or isinstance(mode, (bool, float)):
                return False
            if mode == XYWH:
                x1, y1 = x0 + x1, y0 + y1
            elif mode != XYXY:
                return False
            if not (0 <= x0 < x1 <= right and 0 <= y0 < y1 <= bottom and x0 < width and y0 < height):
                return False
    except (TypeError, ValueError, LookupError):
        return False
    return True
