"""Reads and searches text a stretch at a time, so that a large file never stands in memory as a whole."""

import re
from dataclasses import dataclass

_FIRST_WINDOW, _LARGEST_WINDOW, _LONGEST_MATCH = 1 << 12, 1 << 20, 1 << 10


@dataclass(frozen=True)
class FileText:
    """Lets a file be sliced like bytes. It keeps no file open, so each process that has it reads by itself."""

    path: str
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, stretch: slice) -> bytes:
        start, end, _ = stretch.indices(self.size)
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(max(end - start, 0))


Text = FileText | bytes | memoryview


def find(text: Text, pattern: re.Pattern[bytes], start: int, end: int) -> tuple[int, int] | None:
    """Returns where the first match starts and ends. One of over a kilobyte may be missed."""
    window = _FIRST_WINDOW
    while start < end:
        if match := pattern.search(text[start : min(start + window + _LONGEST_MATCH, end)]):
            return start + match.start(), start + match.end()
        start, window = start + window, min(2 * window, _LARGEST_WINDOW)
    return None


def find_last(text: Text, word: bytes) -> int:
    """Returns where `word` last occurs, or -1, as `bytes.rfind` does."""
    for end in range(len(text), 0, -_LARGEST_WINDOW):
        start = max(end - _LARGEST_WINDOW, 0)
        if (found := bytes(text[start : end + len(word)]).rfind(word)) >= 0:
            return start + found
    return -1
