"""Opens the debugger where a step went wrong."""

import pdb
from types import TracebackType

from d2_ddp_guard.diagnosis.causes import Origin
from d2_ddp_guard.diagnosis.rerun import Rerunner
from d2_ddp_guard.diagnosis.tracing import Tracer, is_users
from d2_ddp_guard.step.calls import Forward


def debug(rerunner: Rerunner, forward: Forward, origin: Origin | None) -> None:
    """At the line of `origin`, or else where the step raises, or else beside the model and its arguments."""
    error = rerunner.run(forward, Tracer(rerunner.model, stop_at=origin.moment) if origin else None).error
    trace = _down_to_users_code(error.__traceback__ if error else None)
    if trace is None:
        try:
            _look_around(rerunner.model, forward.arguments, forward.keywords)
        except RuntimeError as here:
            trace = here.__traceback__
    pdb.post_mortem(trace)


def _look_around(model: object, arguments: object, keywords: object) -> None:
    raise RuntimeError("the step is model(*arguments, **keywords)")


def _down_to_users_code(trace: TracebackType | None) -> TracebackType | None:
    last, link = None, trace
    while link:
        last = link if is_users(link.tb_frame) and "contextlib" not in link.tb_frame.f_code.co_filename else last
        link = link.tb_next
    if last:
        last.tb_next = None
    return trace if last else None
