"""A new check is entered here, or in an adapter's `checks`."""

from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.checks.buffers import BufferCheck
from d2_ddp_guard.step.checks.coverage import CoverageNotes
from d2_ddp_guard.step.checks.drift import DriftCheck
from d2_ddp_guard.step.checks.gradients import GradientCheck
from d2_ddp_guard.step.checks.loss_names import LossNamesCheck
from d2_ddp_guard.step.checks.losses import LossCheck
from d2_ddp_guard.step.checks.record import BatchRecord, TrendRecord
from d2_ddp_guard.step.checks.resuming import ResumeCheck
from d2_ddp_guard.step.checks.weights import SavedWeightsCheck


def standard_checks() -> list[Check]:
    """Causes before symptoms: of a step's errors, the first is reported."""
    return [
        CoverageNotes(),
        BatchRecord(),
        TrendRecord(),
        LossCheck(),
        BufferCheck(),
        GradientCheck(),
        LossNamesCheck(),
        DriftCheck(),
        ResumeCheck(),
        SavedWeightsCheck(),
    ]
