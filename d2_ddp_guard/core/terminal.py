"""Printing findings."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.text import printable, render


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(findings: Sequence[Finding]) -> None:
    with suppress(ValueError, AttributeError):  # closed, or absent
        _write(f"\n{render(findings, colour=has_colour(sys.stderr))}\n")


def say(*lines: str) -> None:
    """What is no finding, such as the summary of a run."""
    _write("".join(f"d2-guard: {printable(line)}\n" for line in lines))


def _write(text: str) -> None:
    """In one write, so that ranks which share a terminal do not interleave."""
    flush()
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()
