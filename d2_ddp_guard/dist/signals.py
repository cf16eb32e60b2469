"""Notices Ctrl-C and SIGTERM on a rank, even while its main thread is blocked in a collective."""

import os
import signal
import socket
import threading
from contextlib import suppress
from types import FrameType


class Terminated(SystemExit):
    """SIGTERM, as KeyboardInterrupt is SIGINT."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated()


def signal_behind(error: BaseException) -> int | None:
    if isinstance(error, KeyboardInterrupt):
        return int(signal.SIGINT)
    return int(signal.SIGTERM) if isinstance(error, Terminated) else None


class Signals:
    """Takes over only the signals that nobody else handles."""

    def __init__(self) -> None:
        self.handled: int | None = None
        """The signal that the main thread has raised as an exception."""
        self._arrived: int | None = None
        self._defaults: dict[int, object] = {}
        self._inbox, self._wakeup = socket.socketpair()
        self._inbox.setblocking(False)
        self._wakeup.setblocking(False)
        self._owns_wakeup = False
        if threading.current_thread() is not threading.main_thread():
            return
        previous = signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        if previous != -1:  # an event loop's
            signal.set_wakeup_fd(previous)
            return
        self._owns_wakeup = True
        for number, default in ((signal.SIGINT, signal.default_int_handler), (signal.SIGTERM, signal.SIG_DFL)):
            if signal.getsignal(number) == default:
                self._defaults[number] = signal.signal(number, self._raise)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.restore)

    def stuck(self) -> int | None:
        """For the watchdog: a signal that has arrived, and that the main thread has not been able to handle."""
        with suppress(OSError):
            for number in self._inbox.recv(256):
                if number in self._defaults and signal.getsignal(number) == self._raise:
                    self._arrived = number
        return None if self.handled else self._arrived

    def restore(self) -> None:
        if self._owns_wakeup and threading.current_thread() is threading.main_thread():
            self._owns_wakeup = False
            signal.set_wakeup_fd(-1)
            for number, default in self._defaults.items():
                if signal.getsignal(number) == self._raise:
                    signal.signal(number, default)  # type: ignore[arg-type]
        if not self._owns_wakeup:
            self._inbox.close()
            self._wakeup.close()

    def _raise(self, number: int, frame: FrameType | None) -> None:
        self.handled = number
        raise exception_for(number)
