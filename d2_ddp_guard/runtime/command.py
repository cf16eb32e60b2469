"""Runs a command as a child process, and forwards signals so that it gets them as if it had been run directly."""

import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from d2_ddp_guard.runtime import signals

# Not forwarded: job-control signals, which a terminal sends to the whole process group, and signals for this process's
# own faults.
_PASSED_ON = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "VTALRM", "PROF", "XCPU", "ABRT")

# A handler cannot tell whether its signal was sent to this process alone or to the whole job, as a terminal, SLURM and
# systemd send theirs. A helper process in the same process group can, because it then gets that signal too. So this
# process writes each signal's number to the helper, which forwards those that it did not get itself. The helper's stdin
# reaches EOF only if this process is killed.
_FORWARDER = """
import os, shutil, signal, sys, time
arrived = {}
for number in signal.pthread_sigmask(signal.SIG_BLOCK, []):
    signal.signal(number, lambda number, _: arrived.update({number: time.monotonic()}))
signal.pthread_sigmask(signal.SIG_SETMASK, [])
child = int.from_bytes(os.read(0, 4), "big")
try:
    while child and (told := os.read(0, 1)):
        asked = time.monotonic()
        time.sleep(0.2)
        if arrived.get(told[0], -9) < asked - 1 or os.getpgid(child) != os.getpgrp():
            os.kill(child, told[0])
    if child:
        os.kill(child, signal.SIGKILL)
finally:
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


def run_command(words: Sequence[str], environment: Mapping[str, str], scratch: str) -> int:
    """Runs the command `words`, and returns its exit status, or minus the signal that killed it.

    Raises OSError if it cannot be started. If this process is killed, so is the command, and the folder `scratch` is
    removed.
    """
    numbers = [getattr(signal, f"SIG{name}") for name in _PASSED_ON]
    with ExitStack() as undo:
        undo.enter_context(signals.handling([signal.SIGCHLD], signal.SIG_DFL))  # if ignored, the status is lost
        forwarder = _start_forwarder(numbers, words, scratch)
        undo.enter_context(forwarder)
        undo.callback(forwarder.kill)
        child = subprocess.Popen(words, env=environment, close_fds=False)

        def tell_forwarder(message: bytes) -> bool:
            with suppress(BrokenPipeError):
                return bool(forwarder.stdin and forwarder.stdin.write(message))
            return False

        def pass_on(number: int, _frame: object) -> None:
            if not tell_forwarder(bytes([number])):
                child.send_signal(number)

        tell_forwarder(child.pid.to_bytes(4, "big"))
        with signals.handling(numbers, pass_on):
            return child.wait()


def _start_forwarder(numbers: Sequence[int], words: Sequence[str], scratch: str) -> "subprocess.Popen[bytes]":
    """Starts the helper process with the signals blocked, so that none can kill it before its handlers are set."""
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        # Its arguments include the command's, so that a `pkill -f` which matches the command matches it too.
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _FORWARDER, scratch, *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
