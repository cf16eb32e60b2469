"""All that the guard takes over in its process: the excepthook, signals, `atexit` and threads. It holds no model."""

import atexit
import dis
import io
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import (
    nullcontext,
    redirect_stderr,
    suppress,
)
from functools import cache, partial
from types import FrameType, TracebackType
from typing import NoReturn, Protocol

from d2_ddp_guard.core import Finding, GuardError, check_broke, relay, terminal
from d2_ddp_guard.runtime.exceptions import LAUNCHERS, chain_of, reached_launcher
from d2_ddp_guard.runtime.signals import Terminated, is_terminating, release_signals, take_over_signals
from d2_ddp_guard.runtime.threads import is_main_thread, start_thread

TICK = 0.2
_SECONDS_FOR_THREADS = 30.0
_SHORTEST_PAUSE, _SECONDS_A_PAUSE_IS_RECENT = 2.0, 10.0
_SILENT = "_d2_guard_silent"


class Watched(Protocol):
    def keep_time(self, elapsed: float) -> None:
        """On a thread that never waits for another process."""

    def listen(self) -> None:
        """On a thread that may: the store's host can freeze too."""

    def on_uncaught(self, error: BaseException) -> bool:
        """Whether it has told the user, so that no traceback is needed."""

    def causes_of(self, error: BaseException) -> list[Finding]:
        """What its step shows about `error`. It stops nothing."""

    def on_exit(self, uncaught: BaseException | None) -> None: ...

    def finalize(self, how: str) -> None: ...


_watched: list[Watched] = []
_threads: dict[str, threading.Thread] = {}
_lock = threading.RLock()
_outermost: FrameType | None = None
_explain_crash: Callable[[BaseException], None] | None = None
_has_pending_guard_error = False
"""True from a call of `guard_error` until an uncaught exception ends a job. At exit it shows a caught error."""
_last_tick = _last_pause_ended = _last_pause = 0.0


def watch(member: Watched, *, has_peers: bool) -> None:
    """All members share two threads, which end with the last of them."""
    global _outermost, _last_tick
    _install(os.getpid())
    with _lock:
        if "keep_time" not in _threads:
            _last_tick = time.monotonic()
        _watched.append(member)
        for work in ("keep_time", "listen") if has_peers else ("keep_time",):
            if work not in _threads:
                _threads[work] = start_thread(work, partial(_attend, work))
    if is_main_thread():
        if has_peers:
            take_over_signals()
        _outermost = sys._getframe()
        while _outermost.f_back:
            _outermost = _outermost.f_back


def unwatch(member: Watched) -> None:
    with _lock, suppress(ValueError):
        _watched.remove(member)
    if not _watched:
        release_signals()


def watched() -> list[Watched]:
    """The one that took a step last comes last."""
    return list(_watched)


def bring_forward(member: Watched) -> None:
    if _watched[-1:] != [member]:
        with _lock:
            _watched.sort(key=lambda each: each is member)


def recent_pause() -> float:
    """Returns for how many seconds this process has just stood still, as when it was suspended. Usually 0."""
    now = time.monotonic()
    if "keep_time" in _threads and now - _last_tick > _SHORTEST_PAUSE:  # that thread has not woken up yet
        return now - _last_tick
    return _last_pause if now - _last_pause_ended < _SECONDS_A_PAUSE_IS_RECENT else 0.0


def after_crash(explain: Callable[[BaseException], None]) -> None:
    """`explain` gets an exception that ends this process, after Python has printed it."""
    global _explain_crash
    _explain_crash = explain
    _install(os.getpid())


def guard_error(findings: Sequence[Finding]) -> GuardError:
    """One that ends the process with its findings in place of a traceback."""
    global _has_pending_guard_error
    _install(os.getpid())
    _has_pending_guard_error = True
    return GuardError(findings)


def silent(error: BaseException) -> BaseException:
    """`error`, which now ends the process without a word."""
    _install(os.getpid())
    setattr(error, _SILENT, True)
    return error


def end_job_with(error: BaseException) -> bool:
    """For an uncaught `error`: whether a job has told the user. One that has several ranks ends the process."""
    return not hasattr(sys, "ps1") and any(member.on_uncaught(error) for member in reversed(watched()))


def tell_of_uncaught(error: BaseException) -> bool:
    """False if the guard has nothing to say."""
    global _has_pending_guard_error
    if end_job_with(error):
        _has_pending_guard_error = False
        return True
    if isinstance(error, GuardError) and error.findings:
        terminal.show(error.findings)
        return True
    return hasattr(error, _SILENT)


def script_returned() -> bool:
    """At exit. Python tells no handler the status of `sys.exit`, so that counts as a failure."""
    if any(frame.f_code.co_filename.endswith(LAUNCHERS) for frame, _ in traceback.walk_stack(None)):
        return sys.exc_info()[1] is None
    return _outermost is None or dis.opname[_outermost.f_code.co_code[_outermost.f_lasti]].startswith("RETURN")


def run_exit_handlers() -> None:
    """As Python would, it first waits for other threads: one may be writing a checkpoint."""
    for stop_pool in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pool()
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))
    atexit.unregister(_at_exit)
    atexit._run_exitfuncs()


def exit_now(code: int) -> NoReturn:
    """From any thread. No destructor runs, since one may wait for a collective that will never end."""
    for child in multiprocessing.active_children():
        child.kill()
    terminal.flush()
    os._exit(code)


@cache
def end_orphans(is_ours: Callable[[], object]) -> None:
    """Ends each forked child that `is_ours` once this process has died."""

    def follow(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        if is_ours():
            os._exit(1)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: start_thread("orphan", partial(follow, os.getppid())))


def _note_tick() -> None:
    global _last_tick, _last_pause, _last_pause_ended
    now = time.monotonic()
    if now - _last_tick > _SHORTEST_PAUSE:
        _last_pause, _last_pause_ended = now - _last_tick, now
    _last_tick = now


def _attend(work: str) -> None:
    last = time.monotonic()
    while True:
        if work == "keep_time":
            _note_tick()
        time.sleep(TICK)
        with _lock:
            if not _watched:
                del _threads[work]
                return
        # Time for which the whole process was suspended does not count.
        elapsed, last = min(time.monotonic() - last, 5 * TICK), time.monotonic()
        for member in watched():
            try:
                member.keep_time(elapsed) if work == "keep_time" else member.listen()
            except Exception as error:
                terminal.show([check_broke("the watchdog", error)])
                unwatch(member)


@cache
def _install(pid: int) -> None:
    """Once in a process. With nothing watched, all of it is inert."""
    previous = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # The hook that init_process_group puts on top collects all output in a buffer, which an exit would lose.
        with redirect_stderr(sys.__stderr__) if isinstance(sys.stderr, io.StringIO) else nullcontext():
            has_told = tell_of_uncaught(error)
        if not has_told:
            previous(kind, error, trace)

    sys.excepthook = excepthook
    atexit.register(_at_exit)
    if multiprocessing.parent_process():  # a forked one runs no atexit handler
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=100)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_the_parent)


def _at_exit() -> None:
    # Python keeps an uncaught exception here, even if another library has taken our excepthook.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    in_launcher = [each for each in chain_of(sys.exc_info()[1]) if reached_launcher(each)]
    uncaught = uncaught or next((each for each in in_launcher if not isinstance(each, SystemExit)), None)
    if _has_pending_guard_error and not any(isinstance(each, GuardError) for each in chain_of(uncaught)):
        relay.note(relay.Kind.CAUGHT)
    if uncaught and _explain_crash:
        _explain_crash(uncaught)
    for member in reversed(watched()):
        member.on_exit(Terminated() if is_terminating() else uncaught)
        unwatch(member)
    # A thread that comes back from the store, or from NCCL, while Python shuts down aborts the process.
    awaited = {"d2-guard-listen": 3.0, "d2-guard-nccl": 1.0, "d2-guard-keep_time": float("listen" in _threads)}
    for thread in threading.enumerate():
        if seconds := awaited.get(thread.name):
            thread.join(seconds)


def _forget_the_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _watched.clear()
    _threads.clear()
    release_signals()
