"""Reads from an exception's traceback where it was raised, and whether the script has caught it."""

import dis
import sys
from collections.abc import Iterator

# Code in these files catches whatever a rank raises, and then ends its process.
LAUNCHERS = ("/torch/multiprocessing/spawn.py", "/multiprocessing/process.py")


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yields `error`, and then each exception in its `__context__` chain."""
    while error is not None:
        yield error
        error = error.__context__


def reached_launcher(error: BaseException) -> bool:
    """True if `error` has propagated to the multiprocessing code that started this process."""
    return bool(error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.endswith(LAUNCHERS))


def seems_caught(error: BaseException) -> bool:
    """True if the script seems to have handled `error` and moved on. Call it from another thread.

    That is so once no thread is handling it, and the outermost frame that it reached is at a different instruction.
    """
    trace = error.__traceback__
    current = [each[1] if isinstance(each, tuple) else each for each in sys._current_exceptions().values()]
    if any(each is error for handled in current for each in chain_of(handled)) or reached_launcher(error):
        return False
    return trace is not None and trace.tb_frame.f_lasti != trace.tb_lasti


def is_raised_by_hand(error: BaseException) -> bool:
    """True if `error` came from a `raise` or `assert` statement, rather than from an operation that failed."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
