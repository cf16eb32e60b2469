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
from d2_ddp_guard.core import GuardError
from d2_ddp_guard.dist import exits
from d2_ddp_guard.dist.rules import failures
from d2_ddp_guard.dist import process
from d2_ddp_guard.dist.stop import StopCause

# Once a rank has ended badly, guarded ones follow by themselves within this time.
_SECONDS_TO_FOLLOW = exits.GRACE + 2.5
# For a rank that handles SIGTERM. torch's launchers give it as long.
_SECONDS_TO_SAVE = 30.0


@dataclass
class _Child:
    rank: int
    process: Any
    pipe: Any
    """Carries its exit message. It ends the rank when closed, which also happens if this process is killed."""
    listening: bool = True


def spawn(worker: Callable[..., None], ranks: range, arguments: tuple[Any, ...]) -> None:
    """Call `worker(local_rank, *arguments)` for each of the global `ranks`, and wait for all."""
    context = multiprocessing.get_context("spawn")
    children: list[_Child] = []
    messages: list[tuple[int, str, str]] = []
    with process.signals_raised():
        try:
            for local_rank, rank in enumerate(ranks):
                ours, theirs = context.Pipe()
                child = context.Process(target=_run_rank, args=(worker, local_rank, arguments, theirs))
                child.start()
                theirs.close()
                children.append(_Child(rank, child, ours))
            if first_failed := _listen(children, messages, until_failure=True):
                unguarded = any(kind == "raised" for _, kind, _ in messages)
                _listen(children, messages, seconds=1.0 if unguarded else _SECONDS_TO_FOLLOW)
                _terminate(children)
                _listen(children, messages, seconds=_SECONDS_TO_SAVE)
        except (KeyboardInterrupt, process.Terminated) as interrupt:
            if isinstance(interrupt, process.Terminated):  # Ctrl-C reaches the whole process group by itself
                _terminate(children)
            _listen(children, messages)  # they may save first; a second signal ends the wait
            if not _findings_in(messages):
                raise process.silent(interrupt) from None
            first_failed = children[0]
        finally:
            _end_all(children)
    if first_failed:
        raise _failure(first_failed, children, messages) from None


def _terminate(children: list[_Child]) -> None:
    for child in children:
        child.process.terminate()


def _listen(
    children: list[_Child], messages: list[Any], *, seconds: float | None = None, until_failure: bool = False
) -> _Child | None:
    """Collect exit messages until all children have exited, or time is up. Returns the first that failed."""
    deadline = None if seconds is None else time.monotonic() + seconds
    while True:
        running = [child for child in children if child.process.is_alive()]
        for child in children:
            _read_messages(child, messages)
        failed = next((child for child in children if child not in running and child.process.exitcode), None)
        # A frozen rank, once named, is not worth waiting for.
        absent = {rank for _, kind, text in messages if kind == "ended" for rank in StopCause.decode(text).absent}
        if (failed and until_failure) or all(child.rank in absent for child in running):
            return failed
        if deadline is not None and time.monotonic() >= deadline:
            return failed
        # A sentinel stays open while forked loader workers live, so exits are polled as well.
        wait([child.pipe for child in running if child.listening] + [child.process.sentinel for child in running], 0.2)


def _read_messages(child: _Child, messages: list[Any]) -> None:
    try:
        while child.listening and child.pipe.poll():
            messages.append((child.rank, *child.pipe.recv()))
    except (EOFError, OSError):
        child.listening = False


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.pipe.close()
    process.wait_until(lambda: not any(child.process.is_alive() for child in children), 1.0)
    for child in children:
        child.process.kill()
        process.wait_until(lambda: not child.process.is_alive(), 5.0)  # noqa: B023


def _findings_in(messages: list[Any]) -> StopCause | None:
    causes = (StopCause.decode(text) for _, kind, text in messages if kind == "ended")
    return next((cause for cause in causes if cause.findings), None)


def _failure(first_failed: _Child, children: list[_Child], messages: list[Any]) -> BaseException:
    raised = [(rank, text) for rank, kind, text in messages if kind == "raised"]
    cause = _findings_in(messages)
    # A rank that raised outside the guard's care looks dead to the others, but we know better.
    if cause and not any(rank in cause.absent for rank, _ in raised):
        finding = cause.findings[0]
        if finding.rule == failures.RANK_FAILED.id and cause.absent == [first_failed.rank] and not finding.stack:
            exact = failures.died(cause.absent, finding.iteration, first_failed.process.exitcode)
            return process.guard_error([replace(exact, evidence=finding.evidence)])
        return process.guard_error(cause.findings)
    failed, index = first_failed.process, children.index(first_failed)
    if failed.exitcode < 0 and -failed.exitcode not in (signal.SIGINT, signal.SIGTERM):
        name = signal.Signals(-failed.exitcode).name
        return ProcessExitedException(
            f"rank {first_failed.rank} was killed by {name}", index, failed.pid, failed.exitcode, name
        )
    if raised:
        rank, text = next((each for each in raised if not failures.is_symptom(RuntimeError(each[1]))), raised[0])
        return ProcessRaisedException(f"\n\n-- Rank {rank} ended with this exception:\n{text}", index, failed.pid)
    numbers = [StopCause.decode(text).signal for _, _, text in messages] + [-failed.exitcode]
    if numbers[0] in (signal.SIGINT, signal.SIGTERM):
        return process.silent(process.exception_for(numbers[0]))
    return ProcessExitedException(
        f"rank {first_failed.rank} exited with status {failed.exitcode}", index, failed.pid, failed.exitcode
    )


def _run_rank(worker: Callable[..., None], local_rank: int, arguments: tuple[Any, ...], pipe: Any) -> None:
    def tell(kind: str, text: str) -> None:
        with suppress(OSError):
            pipe.send((kind, text))

    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        process.exit_now(1)

    exits.tell_launcher = lambda cause: tell("ended", cause.encode())
    process.start_thread("lifeline", end_with_parent)
    try:
        worker(local_rank, *arguments)
    except BaseException as error:
        if isinstance(error, SystemExit) and not process.signal_behind(error):
            raise
        process.end_job_with(error)
        if isinstance(error, GuardError) or process.signal_behind(error):
            cause = StopCause(getattr(error, "findings", []), process.signal_behind(error))
            tell("ended", cause.encode())
            process.exit_now(cause.exit_code)
        tell("raised", traceback.format_exc())
        sys.exit(1)
