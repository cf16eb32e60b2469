"""All that the guard takes over in its process: the excepthook, signals, `atexit` and threads. It holds no model."""

import _signal  # type: ignore[import-not-found]
import atexit
import dis
import io
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    redirect_stderr,
    suppress,
)
from functools import cache, partial
from types import FrameType, TracebackType
from typing import Any, NoReturn, Protocol

from d2_ddp_guard.core import Finding, GuardError, check_broke, relay, terminal

TICK = 0.2
_SECONDS_FOR_THREADS = 30.0
_SHORTEST_PAUSE, _SECONDS_A_PAUSE_IS_RECENT = 2.0, 10.0
_SILENT = "_d2_guard_silent"
# They catch whatever a rank raises, and then end its process.
_LAUNCHERS = ("/torch/multiprocessing/spawn.py", "/multiprocessing/process.py")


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

    def let_go(self, how: str) -> None: ...


class Terminated(SystemExit):
    """SIGTERM, as KeyboardInterrupt is SIGINT."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class _HandlerShownAsDefault(int):
    """A signal handler that `signal.signal` and `signal.getsignal` return as `SIG_DFL`, whose value it has.

    Scripts look at the previous handler to decide whether to call it, to die of the signal after saving, or to install
    their own at all. Each must do what it would do without the guard.
    """

    handle: Callable[[int, FrameType | None], None]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.handle(number, frame)


class _Signals:
    """Takes over only those that nobody else handles, and hears them even while the main thread is blocked."""

    def __init__(self) -> None:
        self._handled = 0
        self._unhandled: tuple[int, int] | None = None
        self._ours: list[int] = []
        self.terminated = False
        self._inbox, self._wakeup = socket.socketpair()
        self._inbox.setblocking(False)
        self._wakeup.setblocking(False)
        self._defaults: dict[int, object] = {}
        on_sigterm = _HandlerShownAsDefault(signal.SIG_DFL)
        on_sigterm.handle = self._raise
        self._handlers: dict[int, object] = {signal.SIGINT: self._raise, signal.SIGTERM: on_sigterm}
        previous = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        if previous != -1:  # an event loop's
            signal.set_wakeup_fd(previous)
            return
        for number, default in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
            if signal.getsignal(number) == default:
                self._defaults[number] = _signal.signal(number, self._handlers[number])  # it converts no integer

    def stuck(self) -> int | None:
        # A handler of the script's may put ours back as it runs, so it must have been ours at the last look too.
        handled, were_ours = self._handled, self._ours
        self._ours = [number for number in self._defaults if self._is_ours(number)]
        for number in self._take_arrivals():
            if number in were_ours and number in self._ours:
                self._unhandled = handled, number
        return self._unhandled[1] if self._unhandled and self._unhandled[0] == self._handled else None

    def close(self) -> None:
        if (current := signal.set_wakeup_fd(-1)) != self._wakeup.fileno():
            signal.set_wakeup_fd(current)
        for number, default in self._defaults.items():
            if self._is_ours(number):
                _signal.signal(number, default)
        self._inbox.close()
        self._wakeup.close()

    def _is_ours(self, number: int) -> bool:
        return _signal.getsignal(number) is self._handlers[number]

    def _take_arrivals(self) -> bytes:
        with suppress(OSError):
            return self._inbox.recv(256)
        return b""

    def _raise(self, number: int, frame: FrameType | None) -> None:
        self._take_arrivals()
        self._handled += 1
        self.terminated |= number == signal.SIGTERM
        raise exception_for(number)


_watched: list[Watched] = []
_threads: dict[str, threading.Thread] = {}
_lock = threading.RLock()
_signals: _Signals | None = None
_outermost: FrameType | None = None
_explain_crash: Callable[[BaseException], None] | None = None
_has_pending_guard_error = False
"""True from a call of `guard_error` until an uncaught exception ends a job. At exit it shows a caught error."""
_last_tick = _last_pause_ended = _last_pause = 0.0


def watch(member: Watched, *, has_peers: bool) -> None:
    """All members share two threads, which end with the last of them."""
    global _signals, _outermost, _last_tick
    _install(os.getpid())
    with _lock:
        if "keep_time" not in _threads:
            _last_tick = time.monotonic()
        _watched.append(member)
        for work in ("keep_time", "listen") if has_peers else ("keep_time",):
            if work not in _threads:
                _threads[work] = start_thread(work, partial(_attend, work))
    if _is_main_thread():
        _signals = _signals or (_Signals() if has_peers else None)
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


def start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=f"d2-guard-{name}", daemon=True)
    thread.start()
    return thread


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.02)
    return True


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated()


def signal_behind(error: BaseException) -> int | None:
    if isinstance(error, KeyboardInterrupt):
        return int(signal.SIGINT)
    return int(signal.SIGTERM) if isinstance(error, Terminated) else None


def stuck_signal() -> int | None:
    """One that has arrived, and that the main thread has not been able to handle."""
    return _signals.stuck() if _signals else None


def recent_pause() -> float:
    """Returns for how many seconds this process has just stood still, as when it was suspended. Usually 0."""
    now = time.monotonic()
    if "keep_time" in _threads and now - _last_tick > _SHORTEST_PAUSE:  # that thread has not woken up yet
        return now - _last_tick
    return _last_pause if now - _last_pause_ended < _SECONDS_A_PAUSE_IS_RECENT else 0.0


def is_terminating() -> bool:
    return bool(_signals and _signals.terminated)


def release_signals() -> None:
    global _signals
    if _signals and _is_main_thread():
        signals, _signals = _signals, None
        signals.close()


def signals_raised() -> AbstractContextManager[object]:
    """For a launcher, which must outlive SIGTERM to end its ranks."""
    return closing(_Signals()) if _is_main_thread() else nullcontext()


@contextmanager
def handling(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Gives these signals a handler, and puts the earlier ones back afterwards."""
    with ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def die_like(status: int) -> int:
    """Of the signal that killed a child, if one did, since a shell tells that from an exit status."""
    if status < 0:
        terminal.flush()
        with suppress(OSError):  # SIGKILL takes no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status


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


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__


def reached_launcher(error: BaseException) -> bool:
    return bool(error.__traceback__ and error.__traceback__.tb_frame.f_code.co_filename.endswith(_LAUNCHERS))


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


def script_returned() -> bool:
    """At exit. Python tells no handler the status of `sys.exit`, so that counts as a failure."""
    if any(frame.f_code.co_filename.endswith(_LAUNCHERS) for frame, _ in traceback.walk_stack(None)):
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


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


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
