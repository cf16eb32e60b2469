"""What the commands share: their flags, the user's code, and where they may write, which is never over their input."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from d2_ddp_guard.core import Finding, UsageError, format_error, lines_for, render_for, write_atomically
from d2_ddp_guard.runtime.environment import search_first

_SIGNATURE = b'<meta name="generator" content="d2_ddp_guard">'


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    what = "register a COCO file and its image folder as the dataset NAME; may be repeated"
    words = ("NAME", "ANNOTATIONS", "IMAGES")
    parser.add_argument("--coco", nargs=3, action="append", default=[], metavar=words, help=what)
    what = "register a dataset in any format as NAME, or its splits as NAME_train, NAME_val; may be repeated"
    parser.add_argument("--data", nargs=3, action="append", default=[], metavar=("NAME", "PATH", "IMAGES"), help=what)
    add_reading_flags(parser)


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    formats = "coco, yolo, labelme, labelme-xml, voc, via, cvat, createml, label-studio, csv or huggingface"
    parser.add_argument("--read-as", metavar="FORMAT", help=f"for a folder that holds more than one: {formats}")
    what = "the VIA attribute or CSV column that holds the class; the value none puts all objects in one class"
    parser.add_argument("--class-from", metavar="NAME", help=what)
    what = "the CSV column, or the key of a Label Studio task, that names the image"
    parser.add_argument("--image-from", metavar="NAME", help=what)


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    what = "a module or .py file that registers datasets or model parts; its add_*_config functions are called"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="MODULE", help=what)


def add_pictures_flag(parser: argparse.ArgumentParser) -> None:
    what = (
        "also allow the report to embed images from DIR, such as a dataset folder elsewhere on the disk; may be "
        "repeated"
    )
    parser.add_argument("--pictures-from", type=_folder, action="append", default=[], metavar="DIR", help=what)


def _folder(word: str) -> str:
    if not os.path.isdir(word):
        raise argparse.ArgumentTypeError(f"{word} is not a folder")
    return word


def picture_folders(args: argparse.Namespace) -> list[str]:
    """Returns the folders that a `check` command names. Those that a dataset or a config names are not among them."""
    of_datasets = [each for _, *paths in args.coco + args.data for each in paths]
    named = [*args.words, args.images, *of_datasets, *args.pictures_from]
    return [each for each in named if isinstance(each, str) and os.path.isdir(each)]


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word} is not a whole number above 0")
    return int(word)


def import_code(name: str, flag: str = "--import") -> Mapping[str, Any]:
    """The globals of a module or a .py file that the user named."""
    is_file = name.endswith(".py")
    if is_file and not os.path.isfile(name):
        raise UsageError(f"{flag} {name}: no such file")
    search_first(os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
    try:
        return runpy.run_path(name) if is_file else vars(importlib.import_module(name))
    except Exception as error:
        raise UsageError(f"{flag} {name} failed:\n{format_error(error)}") from None


def refuse_unfit_for_page(path: str, inputs: Sequence[str] = ()) -> None:
    """A page never replaces a file that is not one.

    Raises UsageError. Call it before the work, so that a typo does not waste a long check.
    """
    if not os.path.basename(path):
        raise UsageError(f'"{path}" is not a file name; name the page, such as report.html')
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: there is no folder {os.path.dirname(path)}")
    if not os.path.exists(path):
        return
    refuse_to_replace(path, inputs)
    # This also spares the inputs that no flag names: images, logs, and the files of registered datasets.
    with suppress(OSError), open(path, "rb") as file:
        if not (head := file.read(200)) or _SIGNATURE in head:
            return
    if not path.lower().endswith((".html", ".htm")):
        raise UsageError(f"{path} already holds something that is not an HTML report; choose another name")


def refuse_to_replace(path: str, inputs: Sequence[str]) -> None:
    """Raises UsageError if `path` is one of the `inputs`, or is there and is no regular file."""
    from d2_ddp_guard.runtime.cores import map_in_order

    if (identity := _identity_of(path)) and identity in map_in_order(_identity_of, inputs):
        raise UsageError(f"{path} is the input itself, which is never overwritten; choose another name")
    if os.path.lexists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file; choose another name")


def _identity_of(path: str) -> tuple[int, int] | None:
    """Returns what `os.path.samefile` compares, or None if there is no such file."""
    try:
        about = os.stat(path)
    except (OSError, ValueError):
        return None
    return about.st_dev, about.st_ino


def write_output(path: str, data: bytes, *, makes_folders: bool = False) -> None:
    try:
        if makes_folders:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def say(*lines: str) -> None:
    print(lines_for(sys.stdout, lines), end="", flush=True)


def show(findings: Sequence[Finding], before: str = "", after: str = "\n") -> None:
    if findings:
        print(before + render_for(sys.stdout, findings) + after)
