"""Reads JSON as people save it, at the speed of a strict parser."""

import codecs
import json
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec
import numpy as np

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.data.geometry import Floats
from d2_ddp_guard.data.rules.sources import unreadable

MOST_BYTES = 8 << 30

# Python writes NaN and Infinity, which strict parsers refuse. They are parsed as these numbers instead.
_NAN_CODE, _INFINITY_CODE = -7e299, 8e299
_STAND_INS = {b"NaN": b"-7e299", b"Infinity": b"8e299"}
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\xff\xd8\xff": "a JPEG image, not annotations",
    b"\x89PNG": "a PNG image, not annotations",
    b"\x80": "a pickle, which is never opened",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the file itself",
    b"<": "XML or HTML, not JSON",
}
_YOLO_FILES = {
    rb"\A\s*\d+( +[\d.e-]+){4,}\s*(\n|\Z)": "a YOLO label file",
    rb"(?m)^(names|nc):": "a YOLO dataset description",
}
_ESCAPE = re.compile(rb"\\.")


def refuse(path: str, reason: str) -> NoReturn:
    raise GuardError([unreadable(path, reason)]) from None


def read_bytes(path: str, most: int = MOST_BYTES) -> bytes:
    try:
        about = os.stat(path)
        if not stat.S_ISREG(about.st_mode):
            refuse(path, "it is not a regular file")
        if about.st_size > most:
            refuse(path, f"it has {about.st_size >> 20:,} MiB, past the limit of {most >> 20:,} MiB")
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError) as error:
        refuse(path, getattr(error, "strerror", None) or str(error))


def encoding_of(data: bytes) -> str:
    by_mark = next((name for mark, name in _ENCODINGS if data.startswith(mark)), None)
    return by_mark or json.detect_encoding(data[:4])


def read_utf8(path: str) -> tuple[bytes, str]:
    """The file as UTF-8 with no byte-order mark, and the encoding that it is stored in."""
    data = read_bytes(path)
    for signature, what in _SIGNATURES.items():
        if data[:64].lstrip().startswith(signature):
            refuse(path, f"it is {what}")
    encoding = encoding_of(data)
    try:
        if encoding != "utf-8":
            data = data[3:] if encoding == "utf-8-sig" else data.decode(encoding).encode()
        if not data.isascii():
            decoder = codecs.getincrementaldecoder("utf-8")()
            for start in range(0, len(data), 1 << 24):
                decoder.decode(data[start : start + (1 << 24)])
    except UnicodeError as error:
        near = bytes(getattr(error, "object", b"")[max(0, getattr(error, "start", 0) - 20) :][:40])
        refuse(path, f"it is not valid {encoding.upper()} near {near!r}; save it again as UTF-8")
    if not data[:4096].strip() and not data.strip():
        refuse(path, "it is empty")
    for pattern, what in _YOLO_FILES.items():
        if re.search(pattern, data[:4096]):
            refuse(path, f"it is {what}, not COCO; convert the dataset to COCO first")
    return data, encoding


def with_stand_ins(data: bytes) -> bytes:
    """`data` with NaN and Infinity, outside strings, as numbers that `restore` knows."""
    view, pieces, done, counted_to, quotes = memoryview(data), [], 0, 0, 0
    has_escapes = b"\\" in data
    for start, word in sorted(_find(data, _STAND_INS)):
        quotes += data.count(b'"', counted_to, start)
        if has_escapes:
            quotes -= sum(match == b'\\"' for match in _ESCAPE.findall(view[counted_to:start]))
        counted_to = start
        if quotes % 2 == 0:
            pieces += [view[done:start], memoryview(_STAND_INS[word])]
            done = start + len(word)
    return b"".join([*pieces, view[done:]]) if pieces else data


def _find(data: bytes, words: Any) -> Iterator[tuple[int, bytes]]:
    for word in words:
        # A search for one byte runs at memory speed, and these capitals are rare.
        start = data.find(word[:1])
        while start >= 0:
            if data.startswith(word, start):
                yield start, word
            start = data.find(word[:1], start + 1)


def restore(column: Floats) -> Floats:
    """In place: the stand-ins become NaN and Infinity again."""
    column[column == _NAN_CODE] = np.nan
    infinite = np.abs(column) == _INFINITY_CODE
    column[infinite] *= np.inf
    return column


def decode(data: bytes, kind: Any, path: str) -> Any:
    """Raises msgspec.ValidationError for JSON of another shape, and GuardError for what is not JSON."""
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            if not re.search("surrogate|out of range|unicode escape", str(error), re.IGNORECASE):
                raise
        # Python reads these, and so does detectron2.
        text = json.dumps(json.loads(data), ensure_ascii=False).encode(errors="replace")
        return msgspec.json.decode(with_stand_ins(text), type=kind)
    except msgspec.ValidationError:
        raise
    except RecursionError:
        refuse(path, "it is nested too deeply: past Python's recursion limit")
    except (msgspec.DecodeError, ValueError) as error:
        refuse(path, _where_it_breaks(data, str(error)))


def _where_it_breaks(data: bytes, error: str) -> str:
    if "truncated" in error or "Unterminated" in error:
        return f"it is not valid JSON: it is cut off after {len(data):,} bytes, on line {data.count(10) + 1:,}"
    found = re.search(r"\((?:byte|char) (\d+)\)", error)
    offset = min(int(found.group(1)), len(data)) if found else 0
    line, column = data.count(b"\n", 0, offset) + 1, offset - data.rfind(b"\n", 0, offset)
    if "trailing characters" in error and line > 1:
        return f"it is JSON Lines, not COCO: a second value starts on line {line}"
    near = data[max(0, offset - 15) : offset + 15].decode(errors="replace")
    return f"it is not valid JSON: it breaks at line {line:,}, column {column:,}, near {near!r}"
