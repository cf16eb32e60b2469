"""Watches updates that a DDP model makes with no all-reduce, as under `no_sync` or through `model.module`."""

import math

from torch.optim import Optimizer

from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.rules.agreement import updates_not_averaged
from d2_ddp_guard.engine.optimizers import gradients_of
from d2_ddp_guard.pytorch.finite import norm_of
from d2_ddp_guard.step.state import StepState

_MOST_LOOKS = 1000
_ROUNDING = 1e-3


class UnreducedUpdates:
    """Warns if the first two ranks apply different gradients in their first such update.

    The ranks must not wait for each other here, since in local SGD each may take its own number of steps. So each
    posts its gradient norm to the store, and the first rank compares them whenever the other's has arrived. A script
    that averages the gradients by hand has equal norms.
    """

    label = "updates with no all-reduce"

    def __init__(self, job: Job) -> None:
        self._job, self._looks_left = job, _MOST_LOOKS * job.comm.is_first
        self._norm: float | None = None

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        job, pair = self._job, self._job.comm.members[:2]
        if self._norm is None and job.comm.rank in pair:
            self._norm = norm_of(gradients_of(optimizer))
            job.post("gradient norm", self._norm)
        if self._looks_left and self._norm is not None:
            theirs = job.posted_by(pair[1], "gradient norm")
            self._looks_left = self._looks_left - 1 if theirs is None else 0
            if theirs is not None and math.isfinite(theirs + self._norm):  # the update gate reports the rest
                differ = not math.isclose(theirs, self._norm, rel_tol=_ROUNDING)
                job.report([updates_not_averaged(dict(zip(pair, (self._norm, theirs), strict=True)))] * differ)
