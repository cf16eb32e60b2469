"""Printing findings, and making the cause of a stop the last thing that a process prints."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import TextIO

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.text import printable, render

_LAST_WORDS = "_d2_guard_last_words"

uncaught_handlers: list[Callable[[BaseException], BaseException]] = []
"""One for each open job: it takes an exception that nothing caught, and returns the one to end with."""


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


def set_last_words(error: BaseException, say: Callable[[], None]) -> None:
    """If `error` ends the process, call `say` in place of printing a traceback."""
    install_excepthook()
    setattr(error, _LAST_WORDS, _LastWords(say))


def explain_uncaught(error: BaseException) -> BaseException:
    return uncaught_handlers[-1](error) if uncaught_handlers else error


def has_last_words(error: BaseException) -> bool:
    return bool(getattr(error, _LAST_WORDS, None))


def say_last_words(error: BaseException) -> bool:
    """False if the guard has nothing to say about `error`."""
    words = getattr(error, _LAST_WORDS, None)
    if words:
        words.say()
    elif isinstance(error, GuardError) and error.findings:
        show(error.findings)
    else:
        return False
    return True


def install_excepthook() -> None:
    if not isinstance(sys.excepthook, _Excepthook):
        sys.excepthook = _Excepthook(sys.excepthook)


class _LastWords:
    def __init__(self, say: Callable[[], None]) -> None:
        self.say = say

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # The user's exception stays picklable: in another process this is an empty tuple.
        return tuple, ()


class _Excepthook:
    def __init__(self, previous: Callable[..., object]) -> None:
        self._previous = previous

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not say_last_words(error if hasattr(sys, "ps1") else explain_uncaught(error)):
            self._previous(kind, error, trace)
