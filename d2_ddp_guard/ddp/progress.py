"""Where the main thread is. It writes a few integers; the watchdog works out the rest, and only when quiet."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from enum import IntEnum

from d2_ddp_guard.core.stacks import format_frames
from d2_ddp_guard.ddp.rules.stalls import Status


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
_COLLECTIVE_FILES = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/d2_ddp_guard/ddp/")
_BUSY_SHARE = 0.01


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
        self.patient = False
        self._thread = threading.get_ident()
        self._moves = self._moves_seen = 0
        self._entered = dict.fromkeys(Phase, 0.0)
        self._cpu_seen = self._cpu_time()

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase:
            self._entered[phase] = time.perf_counter()
        self.phase = phase
        self._moves += 1

    def seconds_until(self, own_end: float) -> tuple[float, float]:
        """This step's data time, and its compute time up to `own_end`, or else up to the start of backward."""
        data, forward, backward = (self._entered[phase] for phase in (Phase.DATA, Phase.FORWARD, Phase.BACKWARD))
        return (forward - data, max(own_end, backward, forward) - forward) if forward > data else (0.0, 0.0)

    def begin_step(self, iteration: int | None = None) -> None:
        following = 0 if self.iteration is None else self.iteration + 1
        self.steps, self.iteration = self.steps + 1, following if iteration is None else iteration
        self.enter(Phase.DATA)

    def cancel_step(self) -> None:
        """There was no batch left for it."""
        self.steps, self.iteration = self.steps - 1, (self.iteration - 1 if self.iteration else None)

    def needs_ranks_after(self, steps: int) -> bool:
        """Whether this rank has gone on to compute a step that a rank which made `steps` will not join."""
        return (self.steps, self.phase) >= (steps + 1, Phase.FORWARD)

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
        waiting = _in_collective(frames)
        self.patient = not waiting and (self.phase is Phase.IDLE or any(map(_is_patient, frames)))
        # Compilation in the first step, and evaluation, take any time: there, computing is progress.
        open_ended = self.steps <= 1 or self.phase >= Phase.BETWEEN_STEPS
        working = open_ended and not waiting and self._cpu_seen - cpu_before > _BUSY_SHARE * elapsed
        self.quiet = 0.0 if moved or working or self.patient else self.quiet + elapsed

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
