"""Draws the faults, runs them, and judges how each training has ended."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from testing.injection import trainings

OUR_FAULT = "please report this stack to d2_ddp_guard"
SURVIVED, NOT_REACHED = "survived", "not reached"
_UNCONTAINED = {
    "ddp/forward_guard.py": "around_forward DDPForwardGuard.before_forward DDPForwardGuard.after_forward",
    "ddp/wrapper.py": "GuardedDDP.forward GuardedDDP._stock_forward GuardedDDP.__getattr__",
    "distributed/collectives/collective_log.py": "_recorded.<locals>.method _recorded_wait.<locals>.wait",
    "engine/guard.py": "Guard.__init__ Guard.__enter__ Guard.steps",
    "engine/loop.py": "Steps.__init__ Steps.__iter__ Steps._each_step",
    "integrations/d2/loading/mapper.py": "GuardedMapper.__call__",
    "integrations/d2/private.py": "cpu_ranks_allowed.<locals>.wrap",
    "runtime/module_calls.py": "_StandIn.__call__ _StandIn._call_for _call_in_sight",
    "runtime/module_hooks.py": "ModuleHook.__call__",
    "runtime/registry.py": "_wrap.<locals>.stand_in",
    # The off switch itself needs these.
    "pytorch/torch_private.py": "job_store",
    "runtime/off_switch.py": "Listener.poll Listener.raise_if_thrown",
    # These run where any exception is taken for one of an image's decoder, or of the user's mapper.
    "data/probing.py": "probe_image.<locals>.describe _is_turned _ends_properly _probe_on_threads.<locals>.work",
    "integrations/d2/experiment/mappers.py": "_Experiment._canvases",
    "integrations/d2/experiment/painting.py": "Canvas.__init__ Canvas._picture",
    # Training goes on with another random state.
    "pytorch/randomness.py": "RandomState.restore",
    # The runner reads the probes one by one instead, and has nothing to report.
    "pytorch/finite.py": "read_back",
}
UNCONTAINED = {f"{file}:{name}" for file, names in _UNCONTAINED.items() for name in names.split()}
"""The functions whose faults are not survived. Most are the few lines that lead from the user's call to a boundary."""
_DEADLINE = 30
_numbers = itertools.count()


@dataclass(frozen=True)
class Fault:
    function: str
    first_call: int

    def __str__(self):
        return f"{self.function} from call {self.first_call}"


class Trials:
    """Those of one way of guarding, on one rank or on the last of several."""

    def __init__(self, zygote, folder, shapes, way, size, **wrapper):
        self._folder, self._arguments, self._size, self._wrapper = folder, (way, shapes), size, wrapper
        self.stock = self._run(zygote, guarded=False).results
        healthy = self._run(zygote, fault=())
        assert healthy.results == self.stock, healthy.outputs
        self.calls = Counter((healthy.folder / trainings.CALLS).read_text().splitlines())
        """How often a healthy training calls each of the guard's functions."""

    def draw(self, seed, count=None):
        """Each fault is in another function. Half begin at its first call, and half at a random one."""
        chance = random.Random(seed)
        functions = chance.sample(sorted(self.calls), min(count or len(self.calls), len(self.calls)))
        return [Fault(each, chance.choice([1, chance.randint(1, self.calls[each])])) for each in functions]

    def outcome(self, zygote, fault):
        """Returns SURVIVED if all ranks end with stock's weights and the fault is said to be ours, and the job."""
        job = self._run(zygote, fault=(fault.function, fault.first_call))
        if not (job.folder / trainings.FIRED).exists():  # the watchdog's calls depend on timing
            return NOT_REACHED, job
        if any(code != 0 for code in job.codes):
            return "hung" if None in job.codes and not any(job.codes) else "crashed", job
        if job.results != self.stock:
            return "other weights", job
        return SURVIVED if OUR_FAULT in job.output(self._size - 1) else "said nothing", job

    def _run(self, zygote, **keywords):
        (folder := self._folder / f"trial{next(_numbers)}").mkdir()
        options = {"size": self._size, "deadline": _DEADLINE, "shuts_down": False, "may_break": True}
        return zygote.run(folder, trainings.train, *self._arguments, **options, **keywords, **self._wrapper)
