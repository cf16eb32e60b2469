"""Tells from the header of a CSV table which columns hold the image, the box, the class, the size and the split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from d2_ddp_guard.data.geometry import AS_CENTRED, AS_XYWH, AS_XYXY, BoxReading
from d2_ddp_guard.data.readers import csvfile
from d2_ddp_guard.data.readers.csvfile import Header
from d2_ddp_guard.data.readers.folders import is_image

# Names are compared in lower case, with only their letters and digits. The earlier one wins.
IMAGE = (
    "filename imagename imagepath imagefile imagefilename filepath imgname imgpath image img file path fname frame "
    "imageid imgid"
)
CLASS = "classname labelname categoryname class label category labels classes tag type name classid labelid categoryid"
SPLIT = "split subset set"
SIZE = ("imagewidth imgwidth imgw width", "imageheight imgheight imgh height")

_LEFT, _TOP = "xmin x1 x0 left minx xtl x bboxx bboxleft", "ymin y1 y0 top miny ytl y bboxy bboxtop"
_WIDTH, _HEIGHT = "bboxwidth boxwidth bboxw boxw w width", "bboxheight boxheight bboxh boxh h height"
_BOXES = (
    (AS_XYXY, ("x0", "y0", "x1", "y1")),
    (AS_XYXY, (_LEFT, _TOP, "xmax x2 right maxx xbr", "ymax y2 bottom maxy ybr")),
    (AS_CENTRED, ("xcenter xcentre centerx centrex cx xc", "ycenter ycentre centery centrey cy yc", _WIDTH, _HEIGHT)),
    (AS_XYWH, (_LEFT, _TOP, _WIDTH, _HEIGHT)),
    (AS_XYWH, ("bbox box bboxes",)),
    (AS_XYXY, ("boxesstring boxes",)),
)
_LISTS_OF_BOXES = ("bboxes", "boxes", "boxesstring")
_BOX_PREFIX = re.compile(r"(?:bbox|bndbox|boundingbox|box|bb|rect|roi)(.+)")
_RETINANET_NAMES = ["image", "xmin", "ymin", "xmax", "ymax", "class"]
_NUMBER = re.compile(r"-?[\d.]+")


@dataclass(frozen=True)
class Columns:
    """Says which columns of a CSV table hold the box, and how their numbers are read."""

    header: Header
    box: Sequence[int]
    """There are four for a box, eight for a quadrilateral, or one that holds all the numbers."""
    reading: BoxReading
    is_usual: bool = True
    """False for names that tables of other kinds have too, such as "boxes" for a count."""

    def named(self, choices: str) -> list[int]:
        """Returns the columns, other than those of the box, that have one of these names."""
        return [each for each in _matching(_keys(self.header), choices) if each not in self.box]

    def called(self, name: str) -> list[int]:
        """Returns the column that the user means by `name`, in a list that is empty if there is none."""
        names = self.header.names
        return [names.index(name)] if name in names else self.named(key_of(name))


def key_of(name: str) -> str:
    return re.sub(r"[\W_]", "", re.sub(r"[(\[].*", "", name).casefold())


def find_columns(text: str) -> Columns | None:
    """Returns the first row that names a box and an image, or else the first that names a box."""
    headers = [each for each in csvfile.possible_headers(text) if any(each.names)]
    if headers and _is_retinanet_row(headers[0]):
        return Columns(Header(_RETINANET_NAMES, ",", 0), [1, 2, 3, 4], AS_XYXY)
    without_image = None
    for columns in filter(None, map(_box_in, headers)):
        if columns.named(IMAGE):
            return columns
        without_image = without_image or columns
    return without_image


def _box_in(header: Header) -> Columns | None:
    keys = _keys(header)
    prefixed = [match[1] if (match := _BOX_PREFIX.fullmatch(key)) else "" for key in keys]
    for names in (keys, prefixed) if len(keys) > 1 else ():
        for reading, choices in _BOXES:
            if all(found := [_matching(names, each) for each in choices]):
                box = _with_all_corners(names, [each[0] for each in found])
                return Columns(header, box, reading, names is keys and keys[box[0]] not in _LISTS_OF_BOXES)
    return None


def _with_all_corners(keys: Sequence[str], box: list[int]) -> list[int]:
    """Returns the eight columns of a quadrilateral, if `box` is only the first two of its corners."""
    for first in (0, 1):
        corners = _matching(keys, " ".join(f"x{number} y{number}" for number in range(first, first + 5)))
        if len(corners) == 8 and corners[:4] == box:
            return corners
    return box


def _keys(header: Header) -> list[str]:
    return [key_of(name) for name in header.names]


def _matching(keys: Sequence[str], choices: str) -> list[int]:
    return [keys.index(each) for each in choices.split() if each in keys]


def _is_retinanet_row(row: Header) -> bool:
    """True for a row of the one common table without a header: keras-retinanet's, which Roboflow exports too."""
    if len(row.names) != len(_RETINANET_NAMES) or not is_image(row.names[0]):
        return False
    return not any(row.names[1:]) or all(map(_NUMBER.fullmatch, row.names[1:5]))
