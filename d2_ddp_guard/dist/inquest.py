"""The time between a rank's error and the job's stop, in which the cause is looked for and written down.

The error stands in the store first. If the search hangs, crashes or is killed, the job ends with that error.
"""

from contextlib import suppress
from typing import Protocol

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.dist.exits import wait_until
from d2_ddp_guard.dist.stop import Stop
from d2_ddp_guard.dist.store import ControlStore, StopCause, StoreLost

SECONDS_TO_RECORD = 4.0


class Examiner(Protocol):
    seconds: float
    """After which a diagnosis gives up by itself. One that is stuck, or its incident, gets three times as long."""

    def can_diagnose(self, errors: list[Finding]) -> bool: ...

    def diagnose(self, errors: list[Finding]) -> tuple[list[Finding], bool]:
        """The errors with their cause, and whether this rank fails by itself. Talks to no other rank."""

    def record(self, errors: list[Finding]) -> list[Finding]:
        """Called on one rank of the job. Returns the errors to stop with."""

    def undo(self, errors: list[Finding]) -> None:
        """Called on every rank that raises the stop: takes back what the failed step has changed."""


def hold_inquest(errors: list[Finding], examiner: Examiner, stop: Stop, board: ControlStore | None) -> None:
    """Returns once the job has an ending. A NaN may have spread to many ranks: one that fails alone speaks."""
    diagnosable = examiner.can_diagnose(errors)
    limit = 3 * examiner.seconds
    is_first = stop.stand(StopCause(errors), limit if diagnosable else SECONDS_TO_RECORD)
    with suppress(StoreLost):
        speaks = is_first
        if diagnosable:
            if is_first:
                terminal.say(f"{errors[0].message}; looking for the cause...")
            _count(board, "suspects", 1)
            errors, fails_alone = examiner.diagnose(errors)
            knows_the_rank = errors[0].rank is not None
            _count(board, "witnesses", int(knows_the_rank))
            speaks = fails_alone or _all_are_cleared(stop, board)
            speaks = speaks and (knows_the_rank or not board or not board.count("witnesses"))
        if speaks and not stop.ending and _count(board, "speakers", 1) == 1:
            stop.propose(StopCause(examiner.record(errors)), final=True)
    wait_until(lambda: stop.ending, limit)
    if not stop.ending:
        stop.propose(StopCause(errors))


def _count(board: ControlStore | None, what: str, add: int = 0) -> int:
    return board.count(what, add) if board else 1


def _all_are_cleared(stop: Stop, board: ControlStore | None) -> bool:
    _count(board, "cleared", 1)
    while board and not wait_until(lambda: stop.ending, 1.5 * stop.poll_seconds):
        if board.count("cleared") >= board.count("suspects"):
            break
    return not stop.ending
