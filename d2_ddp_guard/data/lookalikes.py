"""Why is a file not where its name says? Looks for the same image under a name that a person would take for it."""

import os
import unicodedata
from functools import lru_cache


class Lookalikes:
    def __init__(self, folder: str | None) -> None:
        """`folder` is the image folder, if the names are relative to one."""
        self._folder = folder
        self._listing = lru_cache(maxsize=64)(_listing)

    def find(self, path: str) -> tuple[str, str] | None:
        """The reason, and the file that was meant."""
        forward = path.replace("\\", "/")
        if forward != path and os.path.isfile(forward):
            return "the name has backslashes", forward
        parent, name = os.path.split(forward)
        for entry in self._listing(parent).get(_stem(name), ()):
            if unicodedata.normalize("NFC", entry) == unicodedata.normalize("NFC", name):
                return "accents are encoded differently (NFC against NFD)", os.path.join(parent, entry)
            same = entry.casefold() == name.casefold()
            return f"the {'letter case' if same else 'extension'} differs", os.path.join(parent, entry)
        if self._folder is None:
            return None
        inside = os.path.relpath(forward, self._folder)
        absolute = not forward.startswith(self._folder) or ":" in inside.partition("/")[0]
        for folder in (self._folder, os.path.join(self._folder, "images")):
            if os.path.isfile(candidate := os.path.join(folder, name)):
                return (
                    "the name is an absolute path of another machine" if absolute else "it is in another folder",
                    candidate,
                )
        return None


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(name)[0]).casefold()


def _listing(folder: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    try:
        names = sorted(os.listdir(folder or "."))
    except (OSError, ValueError):
        return entries
    for name in names:
        if not name.lower().endswith((".xml", ".json", ".txt")):
            entries.setdefault(_stem(name), []).append(name)
    return entries
