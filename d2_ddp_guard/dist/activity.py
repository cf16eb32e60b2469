"""What the main thread does, as another thread can tell from its stack and its CPU time."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType

import torch

from d2_ddp_guard.core import format_frames

# (part of a file name, function or None for any): frames under which any wait is normal.
_PATIENT_FRAMES = (
    ("/bdb.py", None),
    ("/pdb.py", None),
    ("pydevd", "do_wait_suspend"),
    ("/torch/serialization.py", "save"),
    ("/torch/distributed/checkpoint/", "save"),
    ("/fvcore/common/checkpoint.py", "save"),
)
_WITHOUT_GRADIENTS = torch.no_grad()(lambda: None).__code__
_OWN_WAITS = f"{Path(__file__).parent}/"
_EXPLICIT = "/torch/distributed/distributed_c10d.py"
_MAY_WAIT = (
    _EXPLICIT,
    "/torch/distributed/_functional_collectives",
    "/torch/distributed/fsdp/",
    "/torch/autograd/",
    "/torch/nn/parallel/",
    f"{Path(__file__).parents[1]}/",
)
_BUSY_SHARE, _BUSY_SHARE_OF_PROCESS = 0.01, 0.2

_Stack = list[tuple[CodeType, int]]


class Activity:
    def __init__(self) -> None:
        self.busy = self.waiting = self.patient = self.in_explicit_collective = self.in_own_wait = False
        self.slow_code: Callable[[], Mapping[CodeType, bool]] = dict
        """Whether a framework's function may take any time. Of those on the stack, the innermost decides."""
        self.is_evaluating: Callable[[], bool] = bool
        self._thread = threading.get_ident()
        self._stacks: list[_Stack] = []
        self._cpu = self._cpu_times()

    def observe(self, elapsed: float, *, has_moved: bool, may_evaluate: bool) -> None:
        before, self._cpu = self._cpu, self._cpu_times()
        own, everyones = ((now - then) / elapsed for now, then in zip(self._cpu, before, strict=True))
        stacks_before, self._stacks = self._stacks, [] if has_moved else self._stacks_of_training()
        codes = [code for code, _ in self._stacks[0]] if self._stacks else []
        top = codes[-1].co_filename if codes else ""
        # A thread that waits for a GPU spins, so there only a changing stack shows work.
        is_still = self._stacks == stacks_before
        self.busy = not is_still if torch.cuda.is_initialized() else own > _BUSY_SHARE
        self.in_explicit_collective, self.in_own_wait = top.endswith(_EXPLICIT), top.startswith(_OWN_WAITS)
        self.waiting = self.in_own_wait or (not self.busy and any(part in top for part in _MAY_WAIT))
        # It may have handed its work to other threads.
        self.busy = not self.waiting and (self.busy or (own <= _BUSY_SHARE and everyones > _BUSY_SHARE_OF_PROCESS))
        slow = self.slow_code() if codes else {}
        evaluates = may_evaluate and bool(codes) and (_WITHOUT_GRADIENTS in codes or self.is_evaluating())
        self.patient = next((slow[code] for code in reversed(codes) if code in slow), evaluates) or any(
            part in code.co_filename and name in (None, code.co_name) for code in codes for part, name in _PATIENT_FRAMES
        )

    def stack(self) -> str:
        stack = self._stacks_of_training()[0]
        return format_frames([traceback.FrameSummary(code.co_filename, line, code.co_name) for code, line in stack])

    def _stacks_of_training(self) -> list[_Stack]:
        """The main thread's, then those of threads that Python did not start, such as autograd's for each device."""
        tops = sys._current_frames()
        del tops[threading.get_ident()]  # a frame that held itself would keep the others, and their models, alive
        pythons = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy-")}
        chosen = [tops.get(self._thread), *(top for ident, top in tops.items() if ident not in pythons)]
        return [[(frame.f_code, line) for frame, line in traceback.walk_stack(top)][::-1] if top else [] for top in chosen]

    def _cpu_times(self) -> tuple[float, float]:
        """The main thread's, and the process's."""
        if hasattr(time, "pthread_getcpuclockid") and self._thread == threading.main_thread().ident:
            return time.clock_gettime(time.pthread_getcpuclockid(self._thread)), time.process_time()
        return time.process_time(), time.process_time()
