"""Writes a COCO file's content as JSON that Python's own parser reads back unchanged, under any locale."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from d2_ddp_guard.data.progress import with_progress

_ENTRIES_AT_A_TIME = 1024


def to_json(content: Mapping[str, Any]) -> bytes:
    """Returns `content` as compact JSON in ASCII. NaN and Infinity are written as Python writes them."""
    return b"".join(_pieces_of(content))


def _pieces_of(content: Mapping[str, Any]) -> Iterator[bytes]:
    """Yields the text in pieces. Lists go in batches, so that a value which msgspec cannot write slows only one."""
    yield b"{"
    for number, (key, value) in enumerate(content.items()):
        yield b"%b%b:" % (b"," if number else b"", _encode(key))
        if not isinstance(value, list):
            yield _encode(value)
            continue
        yield b"["
        for start in with_progress(range(0, len(value), _ENTRIES_AT_A_TIME), "encoding as JSON", " batches"):
            yield b"," if start else b""
            yield _encode(value[start : start + _ENTRIES_AT_A_TIME])[1:-1]
        yield b"]"
    yield b"}"


def _encode(value: Any) -> bytes:
    # msgspec is several times quicker, but it escapes no letter, writes NaN as null, and refuses a lone surrogate.
    with suppress(ValueError, TypeError):
        text = msgspec.json.encode(value)
        if text.isascii():
            if b"null" in text:
                # This raises on NaN. Polygons that are still text hold none, so their length stands in for them.
                json.dumps(value, allow_nan=False, default=len)
            return text
    return json.dumps(value, separators=(",", ":"), default=msgspec.json.decode).encode()
