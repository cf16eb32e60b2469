"""Wraps long lines for a terminal. A word, a command and quoted text each stay in one piece, however long."""

import os
import re
import textwrap
import unicodedata
from typing import TextIO

_USUAL, _NARROWEST, _WIDEST = 80, 40, 120
_TIE = "\0"
"""Stands for a space at which no line may end. Printable text has none."""
_SECOND_HALF = "\1"
"""Follows a letter that takes two columns, as Chinese ones do."""

_COMMAND = r"(?<!`)\b(?:d2-guard|pip) [a-z].*"
_QUOTED = r"""`[^`]*`|"[^"]*"|(?<!\w)'[^']*'(?!\w)|\[[^\[\]]{,60}\]|\([-\d., ]{,60}\)"""
_WITH_ITS_VALUE = r"\b(?:ranks?|iteration|annotation) \d|\d (?:s|px|[MG]iB)\b|\bGUARD\.[A-Z_.]+ "
_WHOLE = [re.compile(each) for each in (_COMMAND, _QUOTED, _WITH_ITS_VALUE)]


def width_of(stream: TextIO) -> int | None:
    """Returns the width to wrap at, or None for a file or a pipe, where each entry stays on one line for grep."""
    try:
        return min(max(os.get_terminal_size(stream.fileno()).columns or _USUAL, _NARROWEST), _WIDEST)
    except (OSError, ValueError, AttributeError):
        return None


def wrap(text: str, width: int | None, first: str = "", rest: str = "", *, by_clause: bool = False) -> list[str]:
    """Splits `text` into lines of at most `width` columns.

    `first` and `rest` begin the lines. With `by_clause`, a text that needs several has a new one after each ";".
    """
    if width is None or fits(first + text, width):
        return [first + text]
    letters = list(text)
    for start, end in (match.span() for each in _WHOLE for match in each.finditer(text)):
        letters[start:end] = text[start:end].replace(" ", _TIE)
    tied, lines = _by_column("".join(letters)), list[str]()
    for part in re.split("(?<=;) ", tied) if by_clause else [tied]:
        lines += textwrap.wrap(
            part,
            width,
            initial_indent=rest if lines else first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return [line.replace(_TIE, " ").replace(_SECOND_HALF, "") for line in lines] or [first]


def fits(line: str, width: int) -> bool:
    return len(_by_column(line)) <= width


def rows_taken(text: str, width: int | None) -> int:
    """Returns the rows that `text` takes on a terminal, which itself folds any line that is too long."""
    return sum(max(1, -(-len(_by_column(line)) // width)) if width else 1 for line in text.splitlines())


def _by_column(text: str) -> str:
    return "".join(each + _SECOND_HALF * (unicodedata.east_asian_width(each) in "WF") for each in text)
