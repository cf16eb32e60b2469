"""Reads from an exception's traceback where it was raised, and whether the script has caught it."""

import dis
import sys
from collections.abc import Iterator

# They catch whatever a rank raises, and then end its process.
LAUNCHERS = ("/torch/multiprocessing/spawn.py", "/multiprocessing/process.py")


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def reached_launcher(error: BaseException) -> bool:
    return bool(error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.endswith(LAUNCHERS))


def seems_caught(error: BaseException) -> bool:
    """From another thread: whether the script has handled `error`, and has gone on."""
    trace = error.__traceback__
    current = [each[1] if isinstance(each, tuple) else each for each in sys._current_exceptions().values()]
    if any(each is error for handled in current for each in chain_of(handled)) or reached_launcher(error):
        return False
    return trace is not None and trace.tb_frame.f_lasti != trace.tb_lasti


def is_raised_by_hand(error: BaseException) -> bool:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
