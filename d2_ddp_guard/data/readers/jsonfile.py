"""Reads JSON as people save it, at the speed of a strict parser, and says what a file is when it is not COCO."""

import json
import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NoReturn

import msgspec

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data.rules.sources import unreadable

MOST_BYTES = 8 << 30
SAVE_AS_UTF8 = "save the file again as UTF-8"

_SIGNATURES = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\xff\xd8\xff": "a JPEG image, not annotations",
    b"\x89PNG": "a PNG image, not annotations",
    b"\x80": "a pickle, which is never opened",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the file itself",
    b"<": "XML or HTML, not JSON",
}

_NAN = "9e9909"
_NUMBERS_FOR_WORDS = {b"NaN": _NAN, b"-Infinity": "-1e999", b"Infinity": "1e999"}


def refuse(path: str, reason: str) -> NoReturn:
    """Raises GuardError, which names the file and why it cannot be read."""
    raise GuardError([unreadable(path, reason)]) from None


@contextmanager
def opened(path: str, most: int = MOST_BYTES) -> Iterator[BinaryIO]:
    """Opens a regular file of at most `most` bytes, with no buffer. Raises GuardError, which gives the cause."""
    try:
        about = os.stat(path)
        if not stat.S_ISREG(about.st_mode):
            refuse(path, "it is not a regular file")
        if about.st_size > most:
            refuse(path, f"it has {about.st_size >> 20:,} MiB, past the limit of {most >> 20:,} MiB")
        with open(path, "rb", buffering=0) as file:
            yield file
    except (OSError, ValueError) as error:
        refuse(path, getattr(error, "strerror", None) or str(error))


def read_bytes(path: str, most: int = MOST_BYTES) -> bytes:
    with opened(path, most) as file:
        return file.read()


def decode_text(data: bytes, path: str, errors: str = "strict") -> tuple[str, str]:
    """Returns the text without its byte-order mark, and its encoding. Raises GuardError, which names the line.

    Every reader decodes here, but for XML, whose parser follows the file's declaration. `json.detect_encoding` tells
    UTF-8, UTF-16 and UTF-32 apart by the first four bytes. No other encoding is ever tried.
    """
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding, errors), encoding
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        near = error.object[max(0, error.start - 20) :][:40]
        refuse(path, f"line {line:,} is not valid {error.encoding.upper()} near {near!r}; {SAVE_AS_UTF8}")


def read_utf8(path: str) -> tuple[bytes, str]:
    """Returns a JSON file as UTF-8 with no byte-order mark, and the encoding that it is stored in."""
    data = read_bytes(path)
    start = data[:64].lstrip()
    for signature, what in _SIGNATURES.items():
        if start.startswith(signature):
            refuse(path, f"it is {what}")
    text, encoding = decode_text(data, path)
    if not text or text.isspace():
        refuse(path, "it is empty")
    return data if encoding == "utf-8" else text.encode(), encoding


def decode(data: bytes, path: str, kind: Any = Any, raw_kind: Any = None) -> Any:
    """Parses JSON in UTF-8 as `kind`.

    Raises msgspec.ValidationError for JSON of another shape, and GuardError for what is not JSON.

    `raw_kind` is `kind` with parts left as `msgspec.Raw`. It is returned as that where it can be.
    """
    try:
        try:
            return msgspec.json.decode(data, type=raw_kind or kind)
        except msgspec.DecodeError as error:
            # It says so too of a lone surrogate near the end.
            if "truncated" in str(error) and b"\\ud" not in data[-12:].lower():
                refuse(path, _cut_off(data))
            if isinstance(error, msgspec.ValidationError) and "out of range" not in str(error):
                raise
        # Python also reads NaN, Infinity and lone surrogates, and so does detectron2.
        with suppress(msgspec.DecodeError):
            return msgspec.json.Decoder(raw_kind or kind, float_hook=_float_of).decode(_with_numbers_for_words(data))
        return msgspec.convert(json.loads(data.decode()), kind)
    except msgspec.ValidationError:
        raise
    except RecursionError:
        refuse(path, "it is nested too deeply: past Python's recursion limit")
    except json.JSONDecodeError as error:
        refuse(path, _where_it_breaks(data, error))
    except ValueError as error:
        refuse(path, f"it is not valid JSON: {error}")


def _with_numbers_for_words(data: bytes) -> bytes:
    """Replaces NaN and Infinity with numbers that a strict parser accepts.

    No string may hold a line break, so if such a word stood in one, the result does not parse.
    """
    for word, number in _NUMBERS_FOR_WORDS.items():
        data = data.replace(word, b"\n%b\n" % number.encode())
    return data


def _float_of(text: str) -> float:
    return math.nan if text == _NAN else float(text)


def _cut_off(data: bytes) -> str:
    return f"it is not valid JSON: it is cut off after {len(data):,} bytes, on line {data.count(10) + 1:,}"


def _where_it_breaks(data: bytes, error: json.JSONDecodeError) -> str:
    if error.pos == len(error.doc) or "Unterminated" in error.msg:
        return _cut_off(data)
    if error.msg == "Extra data" and error.lineno > 1:
        return f"it is JSON Lines, not COCO: a second value starts on line {error.lineno}"
    near = error.doc[max(0, error.pos - 15) : error.pos + 15]
    return f"it is not valid JSON: it breaks at line {error.lineno:,}, column {error.colno:,}, near {near!r}"


def what_it_is(data: bytes, path: str, complaint: str) -> str:
    """Names a JSON file that is not COCO annotations. `complaint` is the parser's reason for refusing it."""
    try:
        top = decode(data, path, list | dict, list[msgspec.Raw] | dict[str, msgspec.Raw])
    except msgspec.ValidationError:
        return "it is not a COCO annotation file: it holds a single value"
    first = next(iter(top.values() if isinstance(top, dict) else top), None)
    if isinstance(first, msgspec.Raw) and memoryview(first)[:1] == b"{":
        first = decode(bytes(first), path, dict, dict[str, msgspec.Raw])
    inner = set(first) if isinstance(first, dict) else set()
    if isinstance(top, list):
        if {"image_id", "score"} <= inner:
            return "it is a list of predictions (COCO results), not annotations; give the ground-truth file"
        if {"file_name", "annotations"} <= inner:
            return "it is a list of detectron2 records, not COCO; register it, and check it by name with --import"
        return "it is not a COCO annotation file: its top level is a list, not an object"
    if {"project", "metadata"} <= top.keys():
        return "it is a project of VIA 3, which is not read; VIA 1 and 2 are"
    return f"it is not a COCO annotation file: {complaint}"
