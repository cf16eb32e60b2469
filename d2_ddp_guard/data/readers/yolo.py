"""Reads YOLO label files: a line for each box or polygon, in fractions of the image."""

import re
from functools import partial

from d2_ddp_guard.data.geometry import AS_CENTRED
from d2_ddp_guard.data.readers import textfile
from d2_ddp_guard.data.readers.shapes import Format, Hints, Labels, Picture, Shape, attempt, numbers, polygon
from d2_ddp_guard.data.rules.exports import Flaw
from d2_ddp_guard.data.rules.sources import FIELD_INVALID

_LINE = re.compile(r"^[ \t]*-?\d+(\.0*(e\+00)?)?([ \t,;]+[-+]?[\d.]+(e[-+]?\d+)?){4,}\s*$", re.IGNORECASE)
_LINES_SNIFFED = 3
_MOST_CLASSES = 100_000
_LARGEST_FRACTION = 2
_LAYOUT = "class x_centre y_centre width height"

_IN_PIXELS = Flaw(
    FIELD_INVALID,
    "are not in fractions of the image",
    f'divide x and width by the image\'s width, and y and height by its height: a line is "{_LAYOUT}", from 0 to 1',
)


def _sniff(head: str) -> bool:
    return any(map(_LINE.match, head.splitlines()[:_LINES_SNIFFED]))


def _read(path: str, hints: Hints) -> Labels:
    lines = enumerate(map(str.split, textfile.read_text(path).splitlines()), 1)
    read = partial(_shape, hints.keypoint_numbers)
    shapes = [attempt(number, read, words) for number, words in lines if words and words[0][0] != "#"]
    has_keypoints = any(shape.detail and not shape.flaw for shape in shapes)
    remarks = ["the keypoints after each box are not read"] if has_keypoints else ()
    return Labels([Picture("", shapes)], reading=AS_CENTRED, whole=1, remarks=remarks)


def _shape(keypoint_numbers: int, words: list[str]) -> Shape:
    values = numbers(*words)
    label = values.pop(0)
    if not label.is_integer() or not 0 <= label < _MOST_CLASSES:
        raise ValueError(f"its class is {words[0]:.20}, not a whole number from 0")
    if len(values) == 4 and max(values) <= _LARGEST_FRACTION:  # a plain box, as most lines are
        return Shape(values, label=int(label))
    has_keypoints = len(values) > 4 and (keypoint_numbers == len(values) - 4 or _has_visibility_flags(values))
    if has_keypoints:
        values = values[:4]
    elif len(values) < 4 or len(values) % 2:
        hint = "; a confidence, as predictions have, does not belong here" if len(values) == 5 else ""
        raise ValueError(f"it has {len(values)} numbers after the class{hint}")
    if max(values) > _LARGEST_FRACTION:
        return Shape(flaw=_IN_PIXELS, detail=f"it holds {max(values):g}")
    shape = Shape(values) if len(values) == 4 else polygon(values)
    shape.label = int(label)
    shape.detail = "keypoints" if has_keypoints else ""
    return shape


def _has_visibility_flags(values: list[float]) -> bool:
    """True if a box is followed by keypoints with a flag each. Only such a flag can be 2."""
    flags = values[6::3]
    return len(values) % 3 == 1 and 2 in flags and set(flags) <= {0, 1, 2}


YOLO = Format(
    id="yolo",
    title="YOLO",
    suffixes=(".txt",),
    sniff=_sniff,
    read=_read,
    layout=f'a line is "{_LAYOUT}" or "class x1 y1 x2 y2 x3 y3 ...", with spaces between and decimal points',
    place_word="line",
    is_per_image=True,
    fixes={
        "box-degenerate": "correct or remove these lines: the width and the height must be above 0",
        "box-outside-image": f'correct these lines: in "{_LAYOUT}", x and y are the centre, and no edge may pass 0 '
        "or 1. Until then each box is clipped to its image",
        "box-duplicate": "remove these lines",
    },
)
