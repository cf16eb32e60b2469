"""Records where the main thread is. That thread writes a few integers, and the watchdog works out the rest."""

import time
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.collectives import collective_log, crash_record
from d2_ddp_guard.distributed.rules.stalls import Status
from d2_ddp_guard.distributed.stopping.activity import Activity, Unmatched


class Phase(IntEnum):
    """Where a rank is in its loop. The first five are the parts of a step, in their order."""

    DATA = 0
    FORWARD = 1
    BACKWARD = 2
    VOTE = 3
    UPDATE = 4
    BETWEEN_STEPS = 5
    IDLE = 6
    """The user's own code outside the loop, which may even wait for a person."""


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
    """The state of a session's loop. `Session` moves it on, and its drivers and the watchdog read it."""

    def __init__(self) -> None:
        self.steps = 0
        """The count of steps begun. Ranks may differ in these, as when one passes over a batch."""
        self.votes = 0
        """The count of votes completed, which every rank counts alike."""
        self.iteration: int | None = None
        self.step_phase = Phase.IDLE
        """The one answer to whether, and where, this rank is in a step."""
        self.in_step = False
        """True if that phase is a part of a step."""
        self.is_loading = False
        """True while an inferred loop waits for a batch, which neither begins nor ends a step."""
        self.in_model = False
        """True inside the model's forward, and after one that has raised."""
        self.in_guard = False
        """True during a diagnosis or the writing of an incident."""
        self.is_diagnosing = False
        """True while the guard itself runs the model, to find the cause of a failed step."""
        self.ran_out = False
        """True if the last loop has ended for want of batches."""
        self.has_finished = False
        """True if the guard was closed at the regular end of training."""
        self.exception: Finding | None = None
        """Describes an exception that has left the latest step, and that the script was free to catch."""
        self.awaits_backward = False
        """True if the latest step has had a forward pass in training mode, and nothing has followed it."""
        self.loop_began_after = 0
        """The count of steps before the current pass over the loader."""
        self.pauses = 0
        self.under_trainer = False
        """True if the steps only train, as a trainer's do. The body of a plain loop may also evaluate."""
        self.may_idle = False
        """True if steps are inferred, so that the script may be doing anything between the calls that are seen."""
        self.files_being_read: Callable[[], Sequence[str]] = tuple
        self.activity = Activity()
        self.quiet = self.unmoved = self.blocked = 0.0
        """The seconds without progress; in the same phase, busy or not; and spent waiting for other ranks."""
        self._moves = self._moves_seen = 0
        self._entered = dict.fromkeys(Phase, 0.0)
        self.seconds_waited = 0.0
        """The time that the whole run has spent waiting for batches."""
        self._waited_before = self._waited_for_batch = self._loading_since = self._got_batch_at = 0.0

    @property
    def phase(self) -> Phase:
        """The phase to report, should this rank hang or fail now."""
        return Phase.DATA if self.is_loading else self.step_phase

    def enter(self, phase: Phase) -> None:
        """Moves on to `phase`. Entering the same one again counts as progress too."""
        if phase is not self.step_phase:
            self._entered[phase] = now = time.perf_counter()
            if self.step_phase is Phase.DATA:
                self.seconds_waited += now - self._entered[Phase.DATA]
                self._waited_for_batch = self.seconds_waited - self._waited_before
                self._waited_before = self.seconds_waited
                self._got_batch_at = now
        self.step_phase, self.in_step = phase, phase < Phase.BETWEEN_STEPS
        self._moves += 1
        crash_record.own.write_phase(Phase.DATA if self.is_loading else phase)

    def set_loading(self, is_loading: bool) -> None:
        if is_loading and not self.is_loading:
            self._loading_since = time.perf_counter()
        elif self.is_loading and not is_loading and self.step_phase is not Phase.DATA:
            self.seconds_waited += time.perf_counter() - self._loading_since
        self.is_loading = is_loading
        self.enter(self.step_phase)

    def seconds_until(self, own_end: float) -> tuple[float, float]:
        """Returns this step's data time, and its compute time up to `own_end`, or else up to the start of backward."""
        if self._entered[Phase.FORWARD] <= self._entered[Phase.DATA]:
            return 0.0, 0.0
        return self._waited_for_batch, max(
            own_end - self._got_batch_at, self._entered[Phase.BACKWARD] - self._got_batch_at, 0.0
        )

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
        """Writes down the batch's images, for the other ranks to name should this one hang or die."""
        names = [each.get("file_name") or each.get("image_id") for each in images if isinstance(each, Mapping)]
        crash_record.own.write_batch([str(name) for name in names if name is not None])

    def cancel_step(self) -> None:
        """Takes back the step that was begun last, since there was no batch left for it."""
        self.steps, self.iteration = self.steps - 1, (self.iteration - 1 if self.iteration else None)
        self.ran_out = True
        crash_record.own.write_step(self.steps, self.iteration)

    @property
    def is_before_vote(self) -> bool:
        return self.phase <= Phase.VOTE

    @property
    def in_training(self) -> bool:
        """True in a step's own work, where the script has no reason to raise an exception on purpose."""
        return self.in_model or self.phase is Phase.DATA or (self.under_trainer and self.in_step)

    @property
    def waits_to_train(self) -> bool:
        """True if a wait here needs the other ranks to go on training.

        False in the script's own collective after a step, which a rank that has left the loop may still join.
        """
        in_ours = self.phase is not Phase.IDLE and self.activity.in_own_wait
        is_scripts = self.activity.waits_for_nccl or self.activity.in_explicit_collective
        return self.is_before_vote or in_ours or (self.in_step and not is_scripts)

    @property
    def position(self) -> list[int]:
        """A value that is greater on a rank that is further along. Each round starts just after a vote."""
        return [self.votes, (self.phase - Phase.UPDATE) % len(Phase)]

    @property
    def phase_name(self) -> str:
        return phase_named(Phase.FORWARD if self.in_model else self.phase, self.steps, under_trainer=self.under_trainer)

    @property
    def patient(self) -> bool:
        return self.pauses > 0 or (self.activity.patient and not self.blocked)

    def overdue(self, limit: float) -> bool:
        """True after `limit` seconds without progress. Outside the loop only a wait for other ranks counts."""
        is_own_code = self.phase is Phase.IDLE or (self.may_idle and not self.in_training)
        return self.quiet >= limit and (not is_own_code or self.blocked > 0)

    def observe(self, elapsed: float, unmatched: Unmatched) -> None:
        """Updates the timers. The watchdog calls it, `elapsed` seconds after its last call."""
        moved, self._moves_seen = self._moves != self._moves_seen, self._moves
        activity = self.activity
        activity.observe(elapsed, unmatched, has_moved=moved, may_evaluate=not self.in_training)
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
            counts=collective_log.bases_and_counts(),
            may_wait_for=list(self.activity.may_wait_for),
            may_time_out=self.activity.may_time_out,
            still=self.activity.still,
            needs_all_ranks=self.is_before_vote,
        )
