"""Lists an exported folder, and interprets the names of its parts."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from d2_ddp_guard.data.readers import jsonfile

IMAGE_FOLDER = re.compile(r"(jpeg)?(images?|imgs?)", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"labels?|annotations?|anns?", re.IGNORECASE)

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".jfif", ".ppm", ".pgm", ".avif")
_NOT_DATA = ("__MACOSX", "__pycache__", "node_modules", "site-packages")
_DIGITS = re.compile(r"([0-9]+)")
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test|eval)(?:ing|id|idation|uation)?(?:set|data)?(?![a-z])")
_dirname = lru_cache(maxsize=256)(os.path.dirname)

Home = tuple[str, ...]
"""A folder's path without the parts such as "images" and "labels". A label file and its image have the same."""


def walk(folder: str, inside: Sequence[str] = ()) -> Iterator[str]:
    """Yields every file below `folder`, in a fixed order. It follows links, but not back to a folder it is `inside`."""
    if (real := os.path.realpath(folder)) in inside:
        return
    files, folders = entries_of(folder)
    yield from files
    for each in folders:
        yield from walk(each, (*inside, real))


def entries_of(folder: str) -> tuple[list[str], list[str]]:
    """Returns the files and the folders in `folder` that are not hidden."""
    files: list[str] = []
    folders: list[str] = []
    prefix = os.path.normpath(os.path.join(folder, "_"))[:-1]
    try:
        with os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in _NOT_DATA:
                    (folders if _is_folder(entry) else files).append(entry.name)
    except PermissionError:
        pass  # such as lost+found; a dataset that is all in one is refused as holding nothing
    except OSError as error:
        jsonfile.refuse(folder, error.strerror or str(error))
    return [prefix + name for name in sorted(files, key=natural_order)], [prefix + name for name in sorted(folders)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    """True for a folder or a link to one. The listing itself tells for all but links, which spares a system call."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def natural_order(text: str) -> tuple[str, str]:
    """Returns a sort key under which 2 comes before 10."""
    parts = _DIGITS.split(text)
    parts[1::2] = [digits.zfill(20) for digits in parts[1::2]]
    return "".join(parts), text


def is_image(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def parts_of(path: str) -> list[str]:
    """Splits a path from any system into its parts, without "." and ".."."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", os.curdir, os.pardir)]


def base_name(path: str) -> str:
    """Returns `os.path.basename(path)`. This and the next three are quicker, and are called often for each file."""
    return os.path.basename(path) if os.altsep else path.rpartition(os.sep)[2]


def folder_of(path: str) -> str:
    """Returns `os.path.dirname(path)`."""
    return _dirname(path.removesuffix(base_name(path)))


def stem_of(path: str) -> str:
    """Returns a file's name without its extension."""
    name = base_name(path)
    stem = name.rpartition(".")[0]
    return stem if stem.strip(".") else name


def suffix_of(path: str) -> str:
    """Returns a file's extension with its dot, in lower case."""
    stem, dot, extension = base_name(path).rpartition(".")
    return (dot + extension).lower() if stem.strip(".") else ""


def parent_of(path: str) -> str:
    return os.path.normpath(os.path.join(path, os.pardir))


def is_within(path: str, folder: str) -> bool:
    return os.path.join(os.path.abspath(path), "").startswith(os.path.join(os.path.abspath(folder), ""))


def split_named_in(names: Iterable[str]) -> str:
    """Returns "train", "trainval", "val", "test" or an empty string. The last name that has one counts."""
    found = [match for name in names for match in _SPLIT.findall(re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())]
    return found[-1].replace("eval", "val") if found else ""


def telling_name(parts: Sequence[str]) -> str:
    """Returns the last part of a folder's path that is not a generic one, such as "images" or "labels"."""
    return "".join(home_in(parts)[-1:])


def home_in(parts: Sequence[str]) -> Home:
    return tuple(each for each in parts if not IMAGE_FOLDER.fullmatch(each) and not LABEL_FOLDER.fullmatch(each))


def home_of(folder: str) -> Home:
    return home_in(parts_of(os.path.abspath(folder)))


def roboflow_export_around(path: str) -> str | None:
    """Returns the folder that holds train/_annotations.coco.json and the other splits, given one of these files."""
    top = parent_of(os.path.dirname(path))
    files = [os.path.join(top, split, "_annotations.coco.json") for split in ("train", "valid", "test")]
    present = [os.path.abspath(each) for each in files if os.path.isfile(each)]
    return top if len(present) > 1 and os.path.abspath(path) in present else None


def twins_of(folder: str, own: re.Pattern[str], other: re.Pattern[str]) -> list[str]:
    """Returns the folders that mirror `folder`, such as data/labels/train for data/images/train.

    One of the last parts, which matches `own`, is replaced by a sibling that matches `other`.
    """
    twins, below = [], list[str]()
    for _ in range(3):
        name, folder = os.path.basename(os.path.abspath(folder)), parent_of(folder)
        if own.fullmatch(name) and os.path.isdir(folder):
            siblings = [each for each in entries_of(folder)[1] if other.fullmatch(os.path.basename(each))]
            twins += [os.path.join(each, *below) for each in siblings]
        below.insert(0, name)
    return list(filter(os.path.isdir, twins))
