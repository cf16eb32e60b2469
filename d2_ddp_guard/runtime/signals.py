"""Turns SIGINT and SIGTERM into exceptions while a job runs, so that its ranks can stop together."""

import _signal  # type: ignore[import-not-found]
import os
import re
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from types import FrameType
from typing import Any

from d2_ddp_guard.core import terminal
from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.registry import Holder, Undo
from d2_ddp_guard.runtime.threads import is_main_thread


class Terminated(SystemExit):
    """The exception for SIGTERM, as KeyboardInterrupt is the one for SIGINT."""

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
    """Handles the signals that nobody else does, and notices them even while the main thread is blocked."""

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


_signals: _Signals | None = None
_holder = Holder()


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated()


def signal_behind(error: BaseException) -> int | None:
    if isinstance(error, KeyboardInterrupt):
        return int(signal.SIGINT)
    return int(signal.SIGTERM) if isinstance(error, Terminated) else None


def stuck_signal() -> int | None:
    """Returns a signal that has arrived, and that the main thread has not been able to handle."""
    return _signals.stuck() if _signals else None


def is_terminating() -> bool:
    return bool(_signals and _signals.terminated)


def is_handled(number: int) -> bool:
    """True if the signal has a handler, even one that native code has set. It works on Linux alone."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    return not caught or bool(int(caught[1], 16) >> (number - 1) & 1)


def take_over_signals() -> None:
    """Handles SIGINT and SIGTERM until `release_signals`. Call it on the main thread."""
    _holder.apply(patches.SIGNALS, _take_over)


def release_signals() -> None:
    """Puts the default handlers back. Only the main thread can, so on any other it does nothing."""
    if is_main_thread():
        _holder.release(on_this_thread=True)


def _take_over() -> Undo:
    global _signals
    _signals = ours = _Signals()

    def undo() -> None:
        global _signals
        _signals = None
        ours.close()

    return undo


def signals_raised() -> AbstractContextManager[object]:
    """Turns both signals into exceptions within a block. A launcher must outlive SIGTERM to end its ranks."""
    return closing(_Signals()) if is_main_thread() else nullcontext()


@contextmanager
def handling(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Gives these signals a handler, and puts the earlier ones back afterwards."""
    with ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, handler))
        yield


def die_like(status: int) -> int:
    """Kills this process with the signal that killed a child, if one did, and otherwise returns its exit status.

    A shell treats the two differently.
    """
    if status < 0:
        terminal.flush()
        with suppress(OSError):  # SIGKILL takes no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
