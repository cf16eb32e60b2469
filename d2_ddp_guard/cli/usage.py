"""What the command lines share."""

import argparse
import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from typing import Any

from d2_ddp_guard.core import UsageError, format_error

__all__ = ["UsageError", "add_coco_flag", "add_import_flag", "import_code", "positive"]


def add_coco_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--coco",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "ANNOTATIONS", "IMAGES"),
        help="register a COCO file and its image folder as the dataset NAME; may be repeated",
    )


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers datasets or model parts; its add_*_config functions are called",
    )


def positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word} is not a whole number above 0")
    return int(word)


def import_code(name: str, flag: str = "--import") -> Mapping[str, Any]:
    """The globals of a module or a .py file that the user named."""
    is_file = name.endswith(".py")
    if is_file and not os.path.isfile(name):
        raise UsageError(f"{flag} {name}: no such file")
    sys.path.insert(0, os.path.dirname(os.path.abspath(name)) if is_file else os.getcwd())
    try:
        return runpy.run_path(name) if is_file else vars(importlib.import_module(name))
    except Exception as error:
        raise UsageError(f"{flag} {name} failed:\n{format_error(error)}") from None
