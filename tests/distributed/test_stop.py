"""The stop machine, on every state and event."""

import itertools
import math

import pytest

from d2_ddp_guard import Finding
from d2_ddp_guard.distributed.stopping.state_machine import Event, State, Stop, StopCause, next_state

HELD, NEW = [Finding("rank-failed", "error", "the first")], [Finding("rank-stalled", "error", "the second")]

# A dot is no change. Columns are in the order of `Event`.
TABLE = """
            PROVISIONAL DIAGNOSED FINAL    LEFT      CLOSE     ALL_LEFT RAISE  CAUGHT UNCAUGHT BLOCKED DEADLINE
RUNNING     DIAGNOSING  STOPPING  STOPPING CATCHABLE FINISHING .        .      .      .        .       .
DIAGNOSING  .           STOPPING  STOPPING .         .         .        RAISED .      .        .       STOPPING
CATCHABLE   DIAGNOSING  STOPPING  STOPPING .         FINISHING .        RAISED .      .        .       .
FINISHING   DIAGNOSING  STOPPING  STOPPING .         .         CLOSED   RAISED .      .        .       .
STOPPING    .           .         .        .         .         .        RAISED .      .        KILLED  KILLED
RAISED      .           .         .        .         .         .        .      CLOSED STOPPING KILLED  .
CLOSED      .           .         .        .         .         .        .      .      .        .       .
KILLED      .           .         .        .         .         .        .      .      .        .       .
"""
HEAD, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {(State[row[0]], Event[event]): cell for row in ROWS for event, cell in zip(HEAD, row[1:], strict=True)}


def at(state):
    cause = None if state in (State.RUNNING, State.FINISHING) else StopCause(HELD)
    return Stop(state, StopCause(HELD, leaver=0) if state is State.CATCHABLE else cause, 5.0)


def event_cause(event):
    return StopCause(NEW, absent=[3], leaver=1 if event is Event.LEFT else None)


@pytest.mark.parametrize(("state", "event"), list(itertools.product(State, Event)))
def test_every_transition(state, event):
    after = next_state(at(state), event, event_cause(event), 9.0)
    if EXPECTED[state, event] == ".":
        assert after == at(state)
    else:
        assert after.state is State[EXPECTED[state, event]]


@pytest.mark.parametrize("event", [Event.FINAL, Event.DEADLINE])
def test_whatever_ends_a_diagnosis_its_error_stays_the_cause(event):
    after = next_state(at(State.DIAGNOSING), event, event_cause(event), 9.0)
    assert (after.cause.findings, after.cause.absent, after.deadline) == (HELD, [3], 9.0)
    assert next_state(at(State.DIAGNOSING), Event.DIAGNOSED, StopCause(NEW)).cause.findings == NEW


def test_a_recorded_exception_becomes_catchable_when_its_own_rank_leaves():
    recording = Stop(State.DIAGNOSING, StopCause(HELD, leaver=1), 5.0)
    assert next_state(recording, Event.LEFT, StopCause(NEW, leaver=2)) == recording
    assert next_state(recording, Event.LEFT, StopCause(NEW, leaver=1)) == Stop(
        State.CATCHABLE, StopCause(NEW, leaver=1)
    )


def test_an_exception_whose_incident_takes_too_long_can_still_be_caught():
    cause = StopCause(HELD, leaver=1)
    assert next_state(Stop(State.DIAGNOSING, cause, 5.0), Event.DEADLINE) == Stop(State.CATCHABLE, cause)


def test_an_exception_is_a_failure_only_if_it_goes_uncaught():
    raised = next_state(at(State.CATCHABLE), Event.RAISE, StopCause(NEW, leaver=1))
    assert not raised.is_certain and raised.deadline == math.inf
    assert next_state(raised, Event.CAUGHT) == Stop(State.CLOSED)
    assert next_state(raised, Event.UNCAUGHT, StopCause(NEW)).is_certain


def test_in_any_order_of_events_a_certain_cause_never_changes_and_nothing_is_killed_without_one():
    reached = [Stop()]
    for _ in range(5):
        following = []
        for before, event in itertools.product(reached, Event):
            cause = StopCause(NEW if before.cause else HELD, leaver=1 if event in (Event.LEFT, Event.RAISE) else None)
            after = next_state(before, event, cause)
            assert not before.is_certain or (after.is_certain and after.cause == before.cause)
            assert after.state is not State.KILLED or after.cause
            following += [after] * (after not in following)
        reached = following
    assert {each.state for each in reached} == set(State)


def test_a_cause_survives_the_store():
    cause = StopCause(HELD, 15, [2], leaver=1, votes=7)
    assert StopCause.decode(cause.encode()) == cause
