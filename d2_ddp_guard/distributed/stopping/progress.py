"""Where the main thread is. It writes a few integers; the watchdog works out the rest, and only when quiet."""

import time
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.collectives import crash_record
from d2_ddp_guard.distributed.rules.stalls import Status
from d2_ddp_guard.distributed.stopping.activity import Activity


class Phase(IntEnum):
    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    VOTE = 3
    UPDATE = 4
    BETWEEN_STEPS = 5
    IDLE = 6
    """The user's own code, outside the loop: it may wait for a person."""


_WORDS = {
    Phase.DATA: "data loading",
    Phase.FORWARD: "the forward pass",
    Phase.BACKWARD: "the backward pass",
    Phase.VOTE: "the guard's checks",
    Phase.UPDATE: "the update",
    Phase.BETWEEN_STEPS: "the hooks or evaluation between steps",
    Phase.IDLE: "your own code",
}


def phase_named(phase: Phase, steps: int, *, under_trainer: bool) -> str:
    if steps and phase is Phase.BACKWARD and not under_trainer:  # it begins as the model returns
        return "the loss or the backward pass"
    return _WORDS[phase] if steps else "start-up"


class Progress:
    def __init__(self) -> None:
        self.steps = 0
        """Steps begun. Ranks may differ in these, as when one passes over a batch."""
        self.votes = 0
        """Votes completed, which every rank counts alike."""
        self.iteration: int | None = None
        self.phase = Phase.IDLE
        self.in_model = self.in_guard = False
        """Inside the model's forward, or one that has raised; inside a diagnosis or the writing of an incident."""
        self.ran_out = self.has_finished = False
        """Its last loop has ended for want of batches; it has closed its guard."""
        self.exception: Finding | None = None
        """Describes an exception that has left the latest step, and that the script was free to catch."""
        self.awaits_backward = False
        """The latest step has had a forward pass in training mode, and nothing has followed it."""
        self.loop_began_after = 0
        """So many steps."""
        self.pauses = 0
        self.under_trainer = False
        """A trainer's steps only train. The body of a plain loop may also evaluate."""
        self.may_idle = False
        """Steps are inferred, so the script may be doing anything between the calls that the guard sees."""
        self.files_being_read: Callable[[], Sequence[str]] = tuple
        self.activity = Activity()
        self.quiet = self.unmoved = self.blocked = 0.0
        """Seconds without progress; in the same phase, busy or not; and waiting for other ranks."""
        self._moves = self._moves_seen = 0
        self._entered = dict.fromkeys(Phase, 0.0)

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase:
            self._entered[phase] = time.perf_counter()
        self.phase = phase
        self._moves += 1
        crash_record.own.write_phase(phase)

    def seconds_until(self, own_end: float) -> tuple[float, float]:
        """This step's data time, and its compute time up to `own_end`, or else up to the start of backward."""
        data, forward, backward = (self._entered[phase] for phase in (Phase.DATA, Phase.FORWARD, Phase.BACKWARD))
        return (forward - data, max(own_end, backward, forward) - forward) if forward > data else (0.0, 0.0)

    def begin_step(self, iteration: int | None) -> int:
        if self.ran_out:
            self.loop_began_after = self.steps
        following = 0 if self.iteration is None else self.iteration + 1
        self.steps, self.iteration = self.steps + 1, following if iteration is None else iteration
        self.in_model = self.ran_out = self.has_finished = self.awaits_backward = False
        crash_record.own.write_step(self.steps, self.iteration)
        self.enter(Phase.DATA)
        return self.iteration

    def note_batch(self, images: Sequence[Mapping[str, Any]]) -> None:
        """For the other ranks to name, should this one hang or die."""
        names = [each.get("file_name") or each.get("image_id") for each in images if isinstance(each, Mapping)]
        crash_record.own.write_batch([str(name) for name in names if name is not None])

    def cancel_step(self) -> None:
        """There was no batch left for it."""
        self.steps, self.iteration = self.steps - 1, (self.iteration - 1 if self.iteration else None)
        self.ran_out = True
        crash_record.own.write_step(self.steps, self.iteration)

    @property
    def in_step(self) -> bool:
        return self.phase < Phase.BETWEEN_STEPS

    @property
    def is_before_vote(self) -> bool:
        return self.phase <= Phase.VOTE

    @property
    def in_training(self) -> bool:
        """In a step's own work, where the script has no reason to raise an exception on purpose."""
        return self.in_model or self.phase is Phase.DATA or (self.under_trainer and self.in_step)

    @property
    def waits_to_train(self) -> bool:
        """As against in the script's own collective after a step, which a rank that has left may still join."""
        in_ours = self.phase is not Phase.IDLE and self.activity.in_own_wait
        is_scripts = self.activity.waits_for_nccl or self.activity.in_explicit_collective
        return self.is_before_vote or in_ours or (self.in_step and not is_scripts)

    @property
    def position(self) -> list[int]:
        """The further along, the greater. What follows a vote comes first."""
        return [self.votes, (self.phase - Phase.UPDATE) % len(Phase)]

    @property
    def phase_name(self) -> str:
        return phase_named(Phase.FORWARD if self.in_model else self.phase, self.steps, under_trainer=self.under_trainer)

    @property
    def patient(self) -> bool:
        return self.pauses > 0 or (self.activity.patient and not self.blocked)

    def overdue(self, limit: float) -> bool:
        """Outside the loop a rank may do nothing for ever, unless it waits for the others."""
        is_own_code = self.phase is Phase.IDLE or (self.may_idle and not self.in_training)
        return self.quiet >= limit and (not is_own_code or self.blocked > 0)

    def observe(self, elapsed: float) -> None:
        """Called by the watchdog, `elapsed` seconds after its last call."""
        moved, self._moves_seen = self._moves != self._moves_seen, self._moves
        activity = self.activity
        activity.observe(elapsed, has_moved=moved, may_evaluate=not self.in_training)
        self.unmoved = 0.0 if moved else self.unmoved + elapsed
        self.blocked = self.blocked + elapsed if activity.waiting else 0.0
        # Compilation in the first step, and evaluation, take any time: there, computing is progress.
        open_ended = self.steps <= 1 or self.phase >= Phase.UPDATE or not self.under_trainer
        self.quiet = 0.0 if moved or (activity.busy and open_ended) or self.patient else self.quiet + elapsed

    def status(self) -> Status:
        return Status(
            position=self.position,
            phase=self.phase_name,
            iteration=self.iteration,
            quiet=self.quiet,
            patient=self.patient,
            waiting=self.blocked > 0,
            waits_for_nccl=self.activity.waits_for_nccl,
            is_timing_out=self.activity.is_timing_out,
            stack=self.activity.stack(),
            files=list(self.files_being_read()) if self.phase is Phase.DATA else [],
        )
