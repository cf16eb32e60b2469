"""The time between a rank's error and the job's stop, in which the cause is looked for and written down.

The error is posted as provisional first. If the search hangs, crashes or is killed, the job ends with that error.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from d2_ddp_guard.core import Finding, terminal
from d2_ddp_guard.distributed.stopping.control_store import StoreLost
from d2_ddp_guard.distributed.stopping.state_machine import Event, State, StopCause
from d2_ddp_guard.distributed.stopping.stopper import Stopper
from d2_ddp_guard.runtime.threads import wait_until

SECONDS_TO_RECORD = 4.0


class StepDiagnoser(Protocol):
    """What a job asks of the step that has failed. None of it talks to another rank, or raises."""

    seconds: float
    """After which a diagnosis gives up by itself. One that is stuck, or its incident, gets three times as long."""

    def explain(self, error: BaseException, known: Sequence[Finding]) -> list[Finding]:
        """The error that is the cause of the exception, if the step shows one or one is `known`."""

    def images(self) -> Sequence[dict[str, Any]]: ...

    def can_diagnose(self, errors: list[Finding]) -> bool: ...

    def diagnose(self, errors: list[Finding]) -> tuple[list[Finding], bool]:
        """The errors with their cause, and whether this rank fails by itself."""

    def record(self, errors: list[Finding], raised: BaseException | None = None) -> list[Finding]:
        """Called on one rank of the job. Returns the errors to stop with."""

    def undo(self, errors: list[Finding]) -> None:
        """Called on every rank that raises the stop: takes back what the failed step has changed."""


def settle_on_cause(errors: list[Finding], diagnoser: StepDiagnoser, stopper: Stopper) -> None:
    """Returns once the job is stopping. A NaN may have spread to many ranks: one that fails alone speaks."""
    diagnosable, limit = diagnoser.can_diagnose(errors), 3 * diagnoser.seconds
    speaks = stopper.post_provisional(StopCause(errors), limit if diagnosable else SECONDS_TO_RECORD)
    with suppress(StoreLost):
        if diagnosable:
            if speaks:
                terminal.say(f"{errors[0].message}; looking for the cause...")
            _count(stopper, "suspects", 1)
            errors, fails_alone = diagnoser.diagnose(errors)
            knows_the_rank = errors[0].rank is not None
            _count(stopper, "witnesses", int(knows_the_rank))
            speaks = fails_alone or _all_are_cleared(stopper)
            speaks = speaks and (knows_the_rank or not stopper.store or not stopper.store.count("witnesses"))
        if speaks and not stopper.stop.is_certain and _count(stopper, "speakers", 1) == 1:
            stopper.propose(StopCause(diagnoser.record(errors)), Event.DIAGNOSED)
    wait_until(lambda: stopper.state is not State.DIAGNOSING, limit)
    stopper.propose(StopCause(errors))


def record_uncaught(
    errors: list[Finding], raised: BaseException | None, diagnoser: StepDiagnoser, stopper: Stopper
) -> list[Finding]:
    """For an exception that the script was left to catch. The first rank writes the incident, and the others wait."""
    diagnosable = diagnoser.can_diagnose(errors)
    limit = 3 * diagnoser.seconds if diagnosable else SECONDS_TO_RECORD
    with suppress(StoreLost):
        if stopper.store and (stopper.hear().ended or not stopper.post_provisional(StopCause(errors), limit)):
            wait_until(lambda: stopper.hear().ended, limit)
            return errors
    return diagnoser.record(diagnoser.diagnose(errors)[0] if diagnosable else errors, raised)


def _count(stopper: Stopper, what: str, add: int) -> int:
    return stopper.store.count(what, add) if stopper.store else 1


def _all_are_cleared(stopper: Stopper) -> bool:
    _count(stopper, "cleared", 1)
    while stopper.store and not wait_until(lambda: stopper.stop.is_certain, 1.5 * stopper.poll_seconds):
        if stopper.store.count("cleared") >= stopper.store.count("suspects"):
            break
    return not stopper.stop.is_certain
