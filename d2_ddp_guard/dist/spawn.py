"""Runs the ranks of one machine as child processes, and speaks for them when they stop."""

import multiprocessing
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from typing import Any

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.dist import exits
from d2_ddp_guard.dist.rules import failures
from d2_ddp_guard.dist.signals import Terminated, exception_for, signal_behind
from d2_ddp_guard.dist.store import StopCause

# Once a rank has ended badly, guarded ones follow by themselves within this time.
_SECONDS_TO_FOLLOW = exits.GRACE + 5.0


@dataclass
class _Child:
    rank: int
    process: Any
    pipe: Any
    """Carries its last words. It ends the rank when closed, which also happens if this process is killed."""
    listening: bool = True


def spawn(worker: Callable[..., None], ranks: range, arguments: tuple[Any, ...]) -> None:
    """Call `worker(local_rank, *arguments)` for each of the global `ranks`, and wait for all."""
    context = multiprocessing.get_context("spawn")
    children: list[_Child] = []
    words: list[tuple[int, str, str]] = []
    owns_sigterm = (
        threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if owns_sigterm:
        signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        for local_rank, rank in enumerate(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_rank, args=(worker, local_rank, arguments, theirs))
            process.start()
            theirs.close()
            children.append(_Child(rank, process, ours))
        first_failed = _listen(children, words, until_failure=True)
        if first_failed:
            unguarded = any(kind == "raised" for _, kind, _ in words)
            _listen(children, words, seconds=1.0 if unguarded else _SECONDS_TO_FOLLOW)
    except (KeyboardInterrupt, Terminated) as interrupt:
        if isinstance(interrupt, Terminated):  # Ctrl-C reaches the whole process group by itself
            for child in children:
                child.process.terminate()
        _listen(children, words, seconds=_SECONDS_TO_FOLLOW)
        if not _findings_in(words):
            terminal.set_last_words(interrupt, lambda: None)
            raise
        first_failed = children[0]
    finally:
        _end_all(children)
        if owns_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if first_failed:
        raise _failure(first_failed, children, words) from None


def _raise_terminated(*_: object) -> None:
    raise Terminated


def _listen(
    children: list[_Child], words: list[Any], *, seconds: float | None = None, until_failure: bool = False
) -> _Child | None:
    """Collect last words until all children have exited, or time is up. Returns the first that failed."""
    deadline = None if seconds is None else time.monotonic() + seconds
    while True:
        running = [child for child in children if child.process.is_alive()]
        for child in children:
            _read_words(child, words)
        failed = next((child for child in children if child not in running and child.process.exitcode), None)
        # A frozen rank, once named, is not worth waiting for.
        absent = {rank for _, kind, text in words if kind == "ended" for rank in StopCause.decode(text).absent}
        if (failed and until_failure) or all(child.rank in absent for child in running):
            return failed
        if deadline is not None and time.monotonic() >= deadline:
            return failed
        # A sentinel stays open while forked loader workers live, so exits are polled as well.
        wait([child.pipe for child in running if child.listening] + [child.process.sentinel for child in running], 0.2)


def _read_words(child: _Child, words: list[Any]) -> None:
    try:
        while child.listening and child.pipe.poll():
            words.append((child.rank, *child.pipe.recv()))
    except (EOFError, OSError):
        child.listening = False


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.pipe.close()
    exits.wait_until(lambda: not any(child.process.is_alive() for child in children), 1.0)
    for child in children:
        child.process.kill()
        exits.wait_until(lambda: not child.process.is_alive(), 5.0)  # noqa: B023


def _findings_in(words: list[Any]) -> StopCause | None:
    endings = (StopCause.decode(text) for _, kind, text in words if kind == "ended")
    return next((ending for ending in endings if ending.findings), None)


def _failure(first_failed: _Child, children: list[_Child], words: list[Any]) -> BaseException:
    terminal.install_excepthook()
    raised = [(rank, text) for rank, kind, text in words if kind == "raised"]
    ending = _findings_in(words)
    # A rank that raised outside the guard's care looks dead to the others, but we know better.
    if ending and not any(rank in ending.absent for rank, _ in raised):
        finding = ending.findings[0]
        if finding.rule == failures.RANK_FAILED.id and ending.absent == [first_failed.rank] and not finding.stack:
            exact = failures.died(ending.absent, finding.iteration, first_failed.process.exitcode)
            return GuardError([replace(exact, evidence=finding.evidence)])
        return GuardError(ending.findings)
    process, index = first_failed.process, children.index(first_failed)
    if process.exitcode < 0 and -process.exitcode not in (signal.SIGINT, signal.SIGTERM):
        name = signal.Signals(-process.exitcode).name
        return ProcessExitedException(
            f"rank {first_failed.rank} was killed by {name}", index, process.pid, process.exitcode, name
        )
    if raised:
        rank, text = next((each for each in raised if not failures.is_symptom(RuntimeError(each[1]))), raised[0])
        return ProcessRaisedException(f"\n\n-- Rank {rank} ended with this exception:\n{text}", index, process.pid)
    numbers = [StopCause.decode(text).signal for _, _, text in words] + [-process.exitcode]
    if numbers[0] in (signal.SIGINT, signal.SIGTERM):
        interrupt = exception_for(numbers[0])
        terminal.set_last_words(interrupt, lambda: None)
        return interrupt
    return ProcessExitedException(
        f"rank {first_failed.rank} exited with status {process.exitcode}", index, process.pid, process.exitcode
    )


def _run_rank(worker: Callable[..., None], local_rank: int, arguments: tuple[Any, ...], pipe: Any) -> None:
    def tell(kind: str, text: str) -> None:
        with suppress(OSError):
            pipe.send((kind, text))

    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        exits.exit_now(1)

    exits.tell_launcher = lambda ending: tell("ended", ending.encode())
    threading.Thread(target=end_with_parent, name="d2-guard-lifeline", daemon=True).start()
    try:
        worker(local_rank, *arguments)
    except BaseException as uncaught:
        error = terminal.explain_uncaught(uncaught)
        if terminal.has_last_words(error):
            terminal.say_last_words(error)
        if isinstance(error, SystemExit) and not signal_behind(error):
            raise
        if isinstance(error, GuardError) or signal_behind(error):
            ending = StopCause(getattr(error, "findings", []), signal_behind(error))
            tell("ended", ending.encode())
            exits.exit_now(ending.exit_code)
        tell("raised", traceback.format_exc())
        sys.exit(1)
