"""Gives a reader the fields of one shape as a dict, so that those which it does not take out can be reported."""

from collections.abc import Iterator, Mapping
from typing import Any
from xml.etree.ElementTree import Element

Fields = dict[str, Any]

_BLANKS = frozenset(["", "0", "0.0", "0.00", "false", "none", "null", "unspecified", "[]", "{}"])
# Tools keep these for themselves. None of them can change a class or a box.
_BOOKKEEPING = frozenset(
    ["id", "area", "source", "z_order", "date", "verified", "username", "line_color", "fill_color"]
)
_LONGEST_VALUE = 100


def fields_of(entry: Any) -> Fields:
    """Returns a copy of a JSON object, or the attributes and the texts of an XML element under their paths."""
    if isinstance(entry, Element):
        fields: Fields = dict(entry.attrib)
        for path, text in _texts_in(entry, ""):
            fields[f"a second {path}" if path in fields else path] = text
        return fields
    if not isinstance(entry, dict):
        raise ValueError(f"it is {entry!r:.40}, which has no fields")
    return dict(entry)


def _texts_in(element: Element, prefix: str) -> Iterator[tuple[str, str]]:
    for child in element:
        if child.tag == "attribute":  # CVAT writes it in one way in its own XML, and in another in Pascal VOC
            name = child.get("name") or child.findtext("name", "")
            yield f"attributes/{name}", child.findtext("value", child.text or "")
        elif len(child):
            yield from _texts_in(child, f"{prefix}{child.tag}/")
        else:
            yield prefix + child.tag, child.text or ""


def nested(fields: Fields, key: str) -> Fields:
    """Returns the JSON object under `key`. What a reader leaves in it is reported with the rest of `fields`."""
    inner = fields[key] = fields_of(fields[key])
    return inner


def discard(fields: Fields, *keys: str) -> None:
    """Takes out these fields and all that is nested in them, because the reader has dealt with them."""
    for key in list(fields):
        outermost = key.partition("/")[0]
        if outermost in keys or outermost.removeprefix("a second ") in keys:
            del fields[key]


def left_in(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns the fields that say anything, as text."""
    left: dict[str, str] = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            left |= {f"{key}/{inner}": _text(each) for inner, each in value.items()}
        elif key not in _BOOKKEEPING:
            left[key] = _text(value)
    return {key: text for key, text in left.items() if text}


def is_blank(text: str) -> bool:
    """True for the values that tools write for a field which is not set."""
    return text.lower() in _BLANKS


def _text(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return "..." if value else ""
    return "" if value is None else str(value).strip()[:_LONGEST_VALUE]
