"""Where the main thread is. It writes a few integers; the watchdog works out the rest, and only when quiet."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path

import torch

from d2_ddp_guard.core.stacks import format_frames
from d2_ddp_guard.dist.rules.stalls import Status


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
# (part of a file name, function or None for any): frames under which any wait is normal.
_PATIENT_FRAMES = (
    ("/bdb.py", None),
    ("/pdb.py", None),
    ("pydevd", "do_wait_suspend"),
    ("/torch/serialization.py", "save"),
    ("/fvcore/common/checkpoint.py", "save"),
    ("/detectron2/checkpoint/", "save"),
    ("", "evaluate"),
)
_COLLECTIVE_FILES = (
    "/torch/distributed/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    f"{Path(__file__).parents[1]}/",
)
_BUSY_SHARE = 0.01
_HELD_UP_AFTER = 2.0


class Progress:
    def __init__(self) -> None:
        self.steps = 0
        """Steps begun."""
        self.iteration: int | None = None
        self.phase = Phase.BETWEEN_STEPS
        self.files_being_read: Callable[[], Sequence[str]] = tuple
        self.quiet = 0.0
        """Seconds without progress, as of the last `observe`."""
        self.unmoved = 0.0
        """Seconds in the same phase, busy or not."""
        self.patient = self.waiting = self.finished = False
        self.voted = True
        """In the last step begun."""
        self.left_in_forward = False
        """An exception in the model has ended a plain loop, and may yet reach the guard."""
        self.steps_are_only_training = False
        """True under a trainer. The body of a plain loop may also evaluate."""
        self._place: list[tuple[str, int | None]] = []
        self._thread = threading.get_ident()
        self._moves = self._moves_seen = 0
        self._entered = dict.fromkeys(Phase, 0.0)
        self._cpu_seen = self._cpu_time()

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase:
            self._entered[phase] = time.perf_counter()
        self.phase = phase
        self.voted = phase is Phase.UPDATE or (self.voted and phase is not Phase.DATA)
        self._moves += 1

    def seconds_until(self, own_end: float) -> tuple[float, float]:
        """This step's data time, and its compute time up to `own_end`, or else up to the start of backward."""
        data, forward, backward = (self._entered[phase] for phase in (Phase.DATA, Phase.FORWARD, Phase.BACKWARD))
        return (forward - data, max(own_end, backward, forward) - forward) if forward > data else (0.0, 0.0)

    def begin_step(self, iteration: int | None = None) -> None:
        following = 0 if self.iteration is None else self.iteration + 1
        self.steps, self.iteration = self.steps + 1, following if iteration is None else iteration
        self.left_in_forward = False
        self.enter(Phase.DATA)

    def cancel_step(self) -> None:
        """There was no batch left for it."""
        self.steps, self.iteration = self.steps - 1, (self.iteration - 1 if self.iteration else None)
        self.voted = True

    def waits_for_one_that_left(self, steps: int, voted: bool) -> bool:
        """The other rank began `steps`. If it left within the last, this one may be about to leave there too."""
        held_up = self.waiting and self.unmoved >= _HELD_UP_AFTER and self.phase in (Phase.BACKWARD, Phase.VOTE)
        return (self.steps, self.phase) >= (steps + 1, Phase.FORWARD) or (self.steps == steps and not voted and held_up)

    def overdue(self, limit: float) -> bool:
        """Outside the loop a rank may do nothing for ever, unless it waits for the others."""
        return self.quiet >= limit and not self.finished and (self.phase is not Phase.IDLE or self.waiting)

    @property
    def in_step(self) -> bool:
        return self.phase < Phase.BETWEEN_STEPS

    @property
    def phase_name(self) -> str:
        return _WORDS[self.phase] if self.steps else "start-up"

    def observe(self, elapsed: float) -> None:
        """Called by the watchdog, `elapsed` seconds after its last call."""
        moved, self._moves_seen = self._moves != self._moves_seen, self._moves
        cpu_before, self._cpu_seen = self._cpu_seen, self._cpu_time()
        self.unmoved = 0.0 if moved else self.unmoved + elapsed
        frames = [] if moved else self._frames()
        self.waiting = _in_collective(frames)
        self.patient = not self.waiting and any(map(_is_patient, frames))
        place_before, self._place = self._place, [(frame.filename, frame.lineno) for frame in frames]
        # A thread that waits for a GPU spins, so there only a changing stack shows work.
        busy = self._cpu_seen - cpu_before > _BUSY_SHARE * elapsed
        busy = busy and not self.waiting and (self._place != place_before or not torch.cuda.is_initialized())
        # Compilation in the first step, and evaluation, take any time: there, computing is progress.
        open_ended = self.steps <= 1 or self.phase >= Phase.UPDATE or not self.steps_are_only_training
        self.quiet = 0.0 if moved or (busy and open_ended) or self.patient else self.quiet + elapsed

    def status(self) -> Status:
        frames = self._frames()
        return Status(
            position=[self.steps, int(self.phase)],
            phase=self.phase_name,
            iteration=self.iteration,
            quiet=self.quiet,
            patient=self.patient,
            waiting=_in_collective(frames),
            stack=format_frames(frames),
            files=list(self.files_being_read()) if self.phase is Phase.DATA else [],
        )

    def _frames(self) -> list[traceback.FrameSummary]:
        top = sys._current_frames().get(self._thread)
        frames = traceback.walk_stack(top) if top else ()
        return [
            traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name, lookup_line=False)
            for frame, line in frames
        ][::-1]

    def _cpu_time(self) -> float:
        if hasattr(time, "pthread_getcpuclockid") and self._thread == threading.main_thread().ident:
            return time.clock_gettime(time.pthread_getcpuclockid(self._thread))
        return time.process_time()


def _in_collective(frames: Sequence[traceback.FrameSummary]) -> bool:
    return bool(frames) and any(part in frames[-1].filename for part in _COLLECTIVE_FILES)


def _is_patient(frame: traceback.FrameSummary) -> bool:
    return any(part in frame.filename and name in (None, frame.name) for part, name in _PATIENT_FRAMES)
