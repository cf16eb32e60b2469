"""Finds the images and the label files that the lines of a list such as train.txt mean."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache

from d2_ddp_guard.data.readers import jsonfile, textfile
from d2_ddp_guard.data.readers.folders import Home, home_in, home_of, is_image, parts_of, split_named_in, stem_of
from d2_ddp_guard.data.readers.image_index import key_of, key_of_name


@dataclass
class Listed:
    """Holds the images and label files that a split's lists name, and the lines that name neither."""

    labels: list[str] = field(default_factory=list)
    labels_by_name: list[str] = field(default_factory=list)
    """Those that fit a line by their name alone. They give way to a line that names their folder too."""
    images: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """The lines that fit neither an image nor a label file."""


def lines_of(path: str) -> list[str]:
    """Returns the paths that a list names. A data.yaml may name one image in place of a list."""
    if is_image(path):
        return [os.path.abspath(path)]
    lines = textfile.read_text(path, jsonfile.MOST_BYTES).splitlines()
    return [line.strip().replace("\\", "/") for line in lines if parts_of(line.strip())]


def as_written(line: str, bases: Iterable[str]) -> str | None:
    """Returns the file that a line names, if it exists as it is written below one of `bases`."""
    return next(filter(os.path.isfile, (os.path.normpath(os.path.join(base, line)) for base in bases)), None)


class ListMatcher:
    """Matches a line by its path as it is written, or else by as much of its end as any folder of the dataset has."""

    def __init__(self, label_files: Sequence[str], images: Sequence[str]) -> None:
        self._home = cache(home_of)
        self._labels, self._images = self._by_name(label_files), self._by_name(images)
        self._image_homes = {self._home(os.path.dirname(path)) for path in images}
        homes = self._image_homes | {self._home(os.path.dirname(path)) for path in label_files}
        self._endings = {home[start:] for home in homes for start in range(len(home))}

    def match(self, path: str, split: str, bases: Sequence[str], result: Listed) -> None:
        """Adds what the list at `path` names to `result`. Its lines may be relative to it or to one of `bases`."""
        endings: dict[str, Home] = {}
        rank = cache(lambda folder: self._rank(folder, split, path))
        for line in lines_of(path):
            if (folder := os.path.dirname(line)) not in endings:
                endings[folder] = self._ending(line, [os.path.dirname(path), *bases])
            key, ending = key_of_name(line), endings[folder]
            images, labels = (self._fitting(files, key, ending) for files in (self._images, self._labels))
            labels_by_name = [] if labels else self._kept_apart(key, is_found=bool(images))
            for found, files in ((result.images, images), (result.labels if ending else result.labels_by_name, labels)):
                best = max((rank(os.path.dirname(each)) for each in files), default=None)
                found += [each for each in files if rank(os.path.dirname(each)) == best]
            result.labels_by_name += labels_by_name
            if not (images or labels or labels_by_name):
                result.lost.append(line)

    def _by_name(self, paths: Sequence[str]) -> dict[tuple[str, Home], list[str]]:
        """Indexes each file by its name, and by its folder's too, since the frames of many videos share names."""
        index = defaultdict(list)
        for path in paths:
            key = key_of(stem_of(path))
            for last in {(), self._home(os.path.dirname(path))[-1:]}:
                index[key, last].append(path)
        return index

    def _ending(self, line: str, bases: Sequence[str]) -> Home:
        written = as_written(line, bases)
        home = self._home(os.path.dirname(written)) if written else home_in(parts_of(line)[:-1])
        return next((home[start:] for start in range(len(home)) if home[start:] in self._endings), ())

    def _fitting(self, files: dict[tuple[str, Home], list[str]], key: str, ending: Home) -> list[str]:
        named = files.get((key, ending[-1:]), [])
        return [each for each in named if not ending or self._home(os.path.dirname(each))[-len(ending) :] == ending]

    def _kept_apart(self, key: str, *, is_found: bool) -> list[str]:
        """Returns the only label file of this name, unless it may be that of another image than the line's."""
        labels, images = self._labels.get((key, ()), []), self._images.get((key, ()), [])
        if len(labels) != 1 or len({os.path.dirname(each) for each in images}) > 1:
            return []
        return labels if is_found or self._home(os.path.dirname(labels[0])) not in self._image_homes else []

    def _rank(self, folder: str, split: str, path: str) -> tuple[int, bool]:
        """Returns a sort key for files that fit equally.

        Those nearest to the list win, then those in its split's folder.
        """
        shared = os.path.commonpath([os.path.abspath(folder), os.path.abspath(os.path.dirname(path))])
        return len(shared), split_named_in(self._home(folder)[-1:]) == split
