"""Reads the files around YOLO's labels: class lists, and the data.yaml that names the splits."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import yaml

from d2_ddp_guard.core import Finding, first_line, listed
from d2_ddp_guard.data.readers import folders, image_lists, jsonfile, textfile
from d2_ddp_guard.data.readers.folders import IMAGE_FOLDER, LABEL_FOLDER, is_within, parent_of, parts_of
from d2_ddp_guard.data.rules import exports

_CLASS_LIST = re.compile(r"(_?classes|labels|class_names)\.txt|.*\.(names|labels)", re.IGNORECASE)
_NAMES_KEY = re.compile(r"""(^|\r|[{,]\s*)["']?(names|nc)["']?\s*:""", re.MULTILINE)
_SPLIT_KEY = re.compile(r"""(^|\r|[{,]\s*)["']?(names|train)["']?\s*:""", re.MULTILINE)
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_ROBOFLOW_ENTRY = re.compile(r"\.\./(train|valid|test)/images/?")
_YAML_SUFFIXES = (".yaml", ".yml")
_ENDINGS_OF_LISTS = ("classes.txt", "labels.txt", "names.txt", ".names", ".labels", *_YAML_SUFFIXES)
"""Every class list and data.yaml has one of these endings, which are quicker to test than `_CLASS_LIST`."""
_LEVELS_SEARCHED = 2


@dataclass
class Description:
    """Holds what a data.yaml says of the classes and the splits."""

    path: str
    classes: tuple[str, ...]
    keypoint_numbers: int
    splits: dict[str, list[str]] = field(default_factory=dict)
    """By name, the image folders and lists that were found."""
    not_found: dict[str, list[str]] = field(default_factory=dict)
    """By name, the entries that lead nowhere."""
    remarks: list[str] = field(default_factory=list)
    guesses: list[Finding] = field(default_factory=list)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path) or os.curdir

    def places(self) -> list[str]:
        """Returns the folders that hold the images of the splits and their labels."""
        places = []
        for entry in (entry for entries in self.splits.values() for entry in entries):
            if os.path.isdir(entry):
                places.append(entry)
                continue
            bases = [os.path.dirname(entry) or os.curdir, self.folder]
            one_of_each = {os.path.dirname(line): line for line in reversed(image_lists.lines_of(entry))}
            found = filter(None, (image_lists.as_written(line, bases) for line in one_of_each.values()))
            places += [bases[0], *sorted(_beside(os.path.dirname(each) or os.curdir, self.folder) for each in found)]
        twins = (twin for place in places for twin in folders.twins_of(place, IMAGE_FOLDER, LABEL_FOLDER))
        return list(dict.fromkeys([*places, *twins]))


def description_for(root: str, listing: Sequence[str]) -> Description | None:
    """Returns the data.yaml in the folder that was given or, for a part of a dataset, above it."""
    inside = [path for path in lists_among(listing) if is_description(path)]
    at_top = [path for path in inside if is_within(root, os.path.dirname(path))]
    above = filter(is_description, lists_above(root, top_of(root)))
    # Several further down are of several datasets.
    paths = at_top or (inside if len(inside) == 1 else [] if inside else list(above))
    return read_description(paths[0]) if paths else None


def top_of(root: str) -> str:
    """Returns the dataset's own folder, if `root` is such as its labels/train."""
    for _ in range(_LEVELS_SEARCHED):
        name = os.path.basename(os.path.abspath(root))
        if LABEL_FOLDER.fullmatch(name) or IMAGE_FOLDER.fullmatch(name) or folders.split_named_in([name]):
            root = parent_of(root)
    return root


def is_description(path: str) -> bool:
    """True for a data.yaml. A model's YAML file has `nc` too, but neither names nor splits."""
    head = textfile.head_of(path) if path.lower().endswith(_YAML_SUFFIXES) else ""
    return bool(head and _NAMES_KEY.search(head) and _SPLIT_KEY.search(head))


def is_class_list(path: str) -> bool:
    return bool(_CLASS_LIST.fullmatch(folders.base_name(path)))


def names_in(path: str) -> tuple[str, ...]:
    """Returns the class names in a class list or a data.yaml."""
    if not is_class_list(path):
        return read_description(path).classes
    return tuple(line.strip() for line in textfile.read_text(path).strip().splitlines())


def read_description(path: str) -> Description:
    try:
        # This loader builds nothing but text, lists and dicts, so a class may be called "no" or "007".
        content = yaml.load(textfile.read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        reason = f"{getattr(error, 'problem', '')}, on line {mark.line + 1}" if mark else first_line(error)
        jsonfile.refuse(path, f"it is not valid YAML: {reason}")
    except RecursionError:
        jsonfile.refuse(path, "it is nested too deeply: past Python's recursion limit")
    if not isinstance(content, dict):
        jsonfile.refuse(path, 'it is not a YOLO description, with "names", "train" and "val"')
    shape = [int(each) for each in _texts(content.get("kpt_shape")) if each.isdecimal() and len(each) < 6]
    description = Description(path, _classes(content, path), shape[0] * shape[1] if len(shape) == 2 else 0)
    entries = [(name, entry) for key, name in _SPLIT_KEYS.items() for entry in _texts(content.get(key))]
    _locate_entries(description, entries, next(iter(_texts(content.get("path"))), "").replace("\\", "/"))
    return description


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str) and each not in ("", "null", "~", "None")]


def _classes(content: dict[str, Any], path: str) -> tuple[str, ...]:
    names = content.get("names") or []
    if isinstance(names, dict) and all(key.isdecimal() and len(key) < 6 for key in names):
        numbered = {int(key): name for key, name in names.items()}
        names = [numbered.get(number, str(number)) for number in range(max(numbered) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        jsonfile.refuse(path, 'its "names" are neither a list of names nor names by number, as in "0: cat"')
    count = next((int(each) for each in _texts(content.get("nc")) if each.isdecimal() and len(each) < 6), None)
    if names and count not in (None, len(names)):
        jsonfile.refuse(path, f'its "nc" is {count}, but its "names" are {len(names)}; correct one of them')
    return tuple(names or map(str, range(count or 0)))


def _locate_entries(description: Description, entries: Sequence[tuple[str, str]], root: str) -> None:
    """Takes each entry as it is written, as Ultralytics does. `root` is the value of "path".

    One that leads nowhere is often from another machine, and stands for the longest end of it that exists here.
    """
    written = {entry: _as_written(description, entry.replace("\\", "/"), root) for _, entry in entries}
    owners = {found: entry for entry, found in written.items() if found}
    moved, outside = [], []
    for name, entry in entries:
        found = written[entry] or _by_its_end(entry, root, description.folder)
        is_of_another_entry = found and not written[entry] and owners.setdefault(found, entry) != entry
        if not found or is_of_another_entry:
            description.not_found.setdefault(name, []).append(entry)
            continue
        description.splits.setdefault(name, []).append(found)
        if not written[entry] and (os.path.isabs(entry) or entry.startswith(os.pardir)):
            moved.append(f"{entry} as {found}")
        elif not is_within(found, description.folder):
            outside.append(f"{found} ({name})")
            own = _by_its_end(entry, root, description.folder)
            if own and is_within(own, description.folder) and own not in owners:
                description.guesses.append(exports.own_files_passed_over(description.path, found, own))
    if moved:
        description.remarks.append(
            f"Paths in {description.path} do not exist as written, so the guard read: {listed(moved, 3)}."
        )
    if outside:
        description.remarks.append(f"{description.path} points outside its own folder, to {listed(outside, 3)}.")


def _as_written(description: Description, entry: str, root: str) -> str | None:
    folder = description.folder
    path = os.path.normpath(os.path.join(folder, root, entry))
    # Roboflow writes "../train/images" for the folder beside the file, and Ultralytics drops the "../" if it must.
    own = os.path.normpath(os.path.join(folder, root, entry.removeprefix("../")))
    if _ROBOFLOW_ENTRY.fullmatch(entry) and os.path.exists(own):
        if os.path.exists(path) and not os.path.samefile(path, own):
            description.guesses.append(exports.two_folders_fit(description.path, entry, own, path))
        path = own
    return _beside(path, folder) if os.path.exists(path) else None


def _by_its_end(entry: str, root: str, folder: str) -> str | None:
    parts = parts_of(os.path.join(root, entry))
    ends = [os.path.join(folder, *parts[start:]) for start in range(len(parts))]
    relative = entry.replace("\\", "/")
    # A lone "images" at the end of "valid/images" may be another split's.
    last = [each for each in ends[-1:] if os.path.basename(each).lower() != "images"]
    tries = [*ends[:-1], os.path.join(folder, relative), *last, *([os.path.join(root, relative)] if root else [])]
    return next((_beside(os.path.normpath(each), folder) for each in tries if os.path.exists(each)), None)


def _beside(path: str, folder: str) -> str:
    """Spells a path inside `folder` as a walk of that folder does, so that no file is listed under two names."""
    for resolve in (os.path.abspath, os.path.realpath):
        if is_within(resolve(path), resolve(folder)):
            return os.path.normpath(os.path.join(folder, os.path.relpath(resolve(path), resolve(folder))))
    return path


def lists_above(folder: str, top: str) -> Iterator[str]:
    """Yields the data.yaml files and class lists in `folder` and its parents as far as `top`, the nearest first."""
    for each in _upwards(folder, top):
        yield from _lists_in(each)


def nearest_lists(label_folders: Iterable[str], top: str) -> dict[str, str | None]:
    """Returns the first of `lists_above` for each folder. A parent that many of them share is listed once."""
    lists_in = cache(_lists_in)
    return {
        folder: next((path for each in _upwards(folder or os.curdir, top) for path in lists_in(each)), None)
        for folder in label_folders
    }


def _upwards(folder: str, top: str) -> Iterator[str]:
    while True:
        yield folder
        parent = parent_of(folder)
        if not is_within(parent, top) or is_within(parent, folder):
            return
        folder = parent


def lists_among(paths: Iterable[str]) -> list[str]:
    likely = [path for path in paths if path.lower().endswith(_ENDINGS_OF_LISTS)]
    found = [path for path in likely if is_class_list(path) or is_description(path)]
    return sorted(found, key=lambda path: (os.path.basename(path) != "data.yaml", path))


def _lists_in(folder: str) -> list[str]:
    try:
        names = [name for name in os.listdir(folder or ".") if name[0] != "."]
    except OSError:
        return []
    wanted = [name for name in names if _CLASS_LIST.fullmatch(name) or name.lower().endswith(_YAML_SUFFIXES)]
    return lists_among(os.path.normpath(os.path.join(folder, name)) for name in wanted)
