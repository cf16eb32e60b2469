"""Reads the header, the rows and the numbers of a CSV file, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from d2_ddp_guard.data.readers import jsonfile

DOUBTFUL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
"""A number whose mark may stand before decimals or between thousands."""

_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE = 30
_HEAD_CHARACTERS = 1 << 16
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[., '\u2019])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?")
_DECIMAL_MARK = re.compile(r"-?\d[\d., '\u2019]*?([.,])\d+([eE][-+]?\d+)?")

Row = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


@dataclass(frozen=True)
class Header:
    """Holds the column names of a CSV file, its delimiter, and the line after which its rows begin."""

    names: list[str]
    delimiter: str
    last_line: int
    """It is 0 if the names are not in the file."""


def possible_headers(text: str) -> Iterator[Header]:
    """Yields each of the first rows as each delimiter splits it, since titles may stand above the header."""
    lines = list(_lines(text[:_HEAD_CHARACTERS]))
    for start in range(min(len(lines), _MOST_LINES_ABOVE)):
        for delimiter in _DELIMITERS:
            rows = _reader(lines[start:], delimiter)
            with suppress(csv.Error):
                yield Header([name.strip() for name in next(rows)], delimiter, start + rows.line_num)


def rows_under(header: Header, text: str, path: str) -> list[Row]:
    """Returns the rows that hold data, each with at least a cell for each name. Raises GuardError for broken CSV."""
    lines = _lines(text)
    for _ in range(header.last_line):
        lines.readline()
    reader = _reader(lines, header.delimiter)
    rows, line, width = [], header.last_line + 1, len(header.names)
    try:
        for stored in reader:
            cells = [cell.strip() for cell in stored] + [""] * (width - len(stored))
            if any(cells) and cells[:width] != header.names and not cells[0].startswith("```"):
                rows.append((line, cells))
            line = header.last_line + reader.line_num + 1
    except csv.Error as error:
        jsonfile.refuse(path, f"it is not valid CSV from line {line:,}: {error}")
    if not rows:
        jsonfile.refuse(path, "it has the names of its columns, but no rows")
    return rows


def _lines(text: str) -> io.StringIO:
    return io.StringIO(text, newline="")


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def write_numbers_plainly(rows: Sequence[Row], columns: Sequence[int], delimiter: str) -> bool:
    """Rewrites the numbers in `columns` as Python reads them.

    Returns whether the file shows what "1,234" and "1.234" mean. If it does not, such numbers stay as they are.
    """
    places = [(cells, each) for _, cells in rows for each in columns if not cells[each].isdecimal()]
    for cells, each in places:
        cells[each] = unicodedata.normalize("NFKC", cells[each])
    telling = (_DECIMAL_MARK.fullmatch(cells[each]) for cells, each in places if not DOUBTFUL.fullmatch(cells[each]))
    marks = {match[1] for match in telling if match}
    # Spreadsheets use semicolons where the comma marks decimals.
    is_plain = not marks and delimiter != ";" and not any("," in cells[each] for cells, each in places)
    decimal = "." if is_plain else marks.pop() if len(marks) == 1 else None
    for cells, each in places:
        if decimal or not DOUBTFUL.fullmatch(cells[each]):
            if (grouped := _GROUPED.fullmatch(cells[each])) and grouped["mark"] != decimal:
                cells[each] = cells[each].replace(grouped["mark"], "")
            cells[each] = cells[each].replace(",", ".")
    return decimal is not None
