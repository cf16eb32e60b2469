"""Parses a COCO file for repair. Sound polygons, which are most of such a file, stay JSON text."""

import re
from typing import Any

import msgspec

from d2_ddp_guard.data.progress import with_progress
from d2_ddp_guard.data.readers import jsonfile

_ANNOTATIONS_AT_A_TIME = 1024
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789.-", b"0" * 11)
"""A number's point and sign count as digits here."""
_ABSURD_NUMBER = b"0" * 100
"""A number of this many digits may overflow, so its polygon is parsed and left to the repairs."""
_SOUND_WITHOUT_DIGITS = re.compile(rb"\[(?:\[,,,,,(?:,,)*\],?)+\]")
"""Matches a list of polygons, each with an even count of at least six numbers, once their digits are taken out."""


def content_of(data: bytes, path: str) -> dict[str, Any]:
    """Returns all that a COCO file holds. Read an annotation's mask with `segmentation_of`."""
    content: dict[str, Any] = jsonfile.decode(data, path, dict, dict[str, msgspec.Raw])
    for key, value in content.items():
        if isinstance(value, msgspec.Raw):  # a file that only Python's own parser accepts comes already parsed
            content[key] = _annotations(value, path) if key == "annotations" else jsonfile.decode(bytes(value), path)
    return content


def segmentation_of(annotation: dict[str, Any]) -> Any:
    """Returns an annotation's "segmentation" as Python values, or None if it has none."""
    stored = annotation.get("segmentation")
    return msgspec.json.decode(stored) if isinstance(stored, msgspec.Raw) else stored


def _annotations(stored: msgspec.Raw, path: str) -> list[dict[str, Any]]:
    entries, annotations = msgspec.json.decode(stored, type=list[msgspec.Raw]), []
    for start in with_progress(range(0, len(entries), _ANNOTATIONS_AT_A_TIME), "reading COCO", " batches"):
        text = b"[%b]" % b",".join(entries[start : start + _ANNOTATIONS_AT_A_TIME])
        batch = msgspec.json.decode(text, type=list[dict[str, msgspec.Raw]])
        polygons = list(map(_take_sound_polygons, batch))
        for annotation, kept in zip(jsonfile.decode(msgspec.json.encode(batch), path), polygons, strict=True):
            if kept:
                annotation["segmentation"] = kept
            annotations.append(annotation)
    return annotations


def _take_sound_polygons(fields: dict[str, Any]) -> msgspec.Raw | None:
    """Returns the text of an annotation's polygons if no repair could change them, and leaves null in their place."""
    text = msgspec.json.format(fields.get("segmentation", b"null"), indent=-1)
    outline = text.translate(_DIGITS_TO_ZEROS)
    if _ABSURD_NUMBER in outline or not _SOUND_WITHOUT_DIGITS.fullmatch(outline.translate(None, b"0")):
        return None
    fields["segmentation"] = None
    return msgspec.Raw(text)
