"""Where a command may write: never over its input, and a page never over a file that is not one."""

import os
from collections.abc import Sequence

from d2_ddp_guard.core import UsageError, write_atomically

_SIGNATURE = b'<meta name="generator" content="d2_ddp_guard">'


def refuse_unfit_for_page(path: str, inputs: Sequence[str] = ()) -> None:
    """Raises UsageError. Call it before the work, so that a typo does not waste a long check."""
    if not os.path.basename(path):
        raise UsageError(f'"{path}" is not a file name; name the page, such as report.html')
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise UsageError(f"cannot write {path}: there is no folder {os.path.dirname(path)}")
    if not os.path.exists(path):
        return
    refuse_to_replace(path, inputs)
    # This also spares the inputs that no flag names: images, logs, and the files of registered datasets.
    if not path.lower().endswith((".html", ".htm")) and not _is_empty_or_ours(path):
        raise UsageError(f"{path} already holds something that is not a page; choose another name")


def refuse_to_replace(path: str, inputs: Sequence[str]) -> None:
    """Raises UsageError if `path` is one of the `inputs`, or is there and is no regular file."""
    if os.path.exists(path) and any(os.path.exists(each) and os.path.samefile(each, path) for each in inputs):
        raise UsageError(f"{path} is the input itself, which is never overwritten; choose another name")
    if os.path.lexists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file; choose another name")


def write_output(path: str, data: bytes) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _is_empty_or_ours(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            head = file.read(200)
    except OSError:
        return False
    return not head or _SIGNATURE in head
