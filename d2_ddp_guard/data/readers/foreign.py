"""Recognises the common formats that are not read, so that they are named and never taken for damaged YOLO files."""

import os
import re
from collections.abc import Sequence

from d2_ddp_guard.data.readers import textfile
from d2_ddp_guard.data.readers.folders import is_image, stem_of

ADVICE = "export the dataset as COCO, YOLO or Pascal VOC, or convert it"

_NUMBER, _WORD = r"-?\d+(\.\d*)?(e[-+]?\d+)?", r"[^\W\d][^\s,]*"
_FIRST_LINES = {
    "DOTA": rf"imagesource:.*|gsd:.*|({_NUMBER}\s+){{8}}{_WORD}( {_WORD})*(\s+\d)?",
    "KITTI": rf"{_WORD}(\s+{_NUMBER}){{14,15}}",
    "Keras TXT": rf".+\.\w{{3,4}}(\s+({_NUMBER},){{4}}\w+)+",
}
_LINES_SNIFFED = 20
_LONGEST_LINE = 1 << 14
_MASK_NAME = re.compile(
    r"mask|segmentation(class|object)|ground.?truth|(?<![a-z])(gt|labels?|annotations?)(?![a-z])", re.IGNORECASE
)


def format_of(path: str) -> str | None:
    """Returns the name of the format that a text file is in, if it is one of those that are refused."""
    if not path.lower().endswith(".txt"):
        return None
    lines = [line.strip() for line in textfile.head_of(path, _LONGEST_LINE).splitlines()[:_LINES_SNIFFED]]
    return next((name for name, line in _FIRST_LINES.items() if any(re.fullmatch(line, each) for each in lines)), None)


def mask_among(listing: Sequence[str], root: str) -> str | None:
    """Returns a PNG file whose name or folder says that it is a mask, and that is named after another image."""
    images = list(filter(is_image, listing))
    masks = {
        each for each in images if each.lower().endswith(".png") and _MASK_NAME.search(os.path.relpath(each, root))
    }
    stems = {stem_of(each) for each in images if each not in masks}
    for path in sorted(masks):
        stem = stem_of(path)
        starts = [stem[: cut.start()] for cut in re.finditer("[-_.]|$", stem)]
        if not stems.isdisjoint([*starts, _MASK_NAME.sub("", stem).strip("-_")]):
            return path
    return None
