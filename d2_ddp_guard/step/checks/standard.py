"""Lists the checks that every guarded run gets. Register a new check here, or in an adapter's `checks`."""

from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.checks import (
    agreement,
    blank,
    coverage,
    drift,
    failed_batch,
    feed,
    gradient_use,
    gradients,
    initial,
    learning,
    losses,
    memory,
    order,
    ownership,
    record,
    resuming,
    stored,
    updates,
    weights,
)


def standard_checks() -> list[Check]:
    """Returns new instances of the standard checks.

    Causes are listed before symptoms, because only the first of a step's errors is reported.
    """
    return [
        coverage.CoverageNotes(),
        record.BatchRecord(),
        record.FirstWeightsRecord(),
        record.RateRecord(),
        losses.LossCheck(),
        weights.BufferCheck(),
        gradients.GradientCheck(),
        agreement.LossNamesCheck(),
        drift.DriftCheck(),
        agreement.ResumeCheck(),
        weights.SavedWeightsCheck(),
        updates.OptimizedCheck(),
        ownership.OwnershipCheck(),
        resuming.RestoredStateCheck(),
        updates.EmptyUpdateCheck(),
        updates.StaleGradientCheck(),
        gradient_use.DiscardedGradientCheck(),
        gradient_use.ScaledClippingCheck(),
        updates.ModeCheck(),
        initial.EmptyLoadCheck(),
        initial.FrozenStemCheck(),
        learning.ActivationCheck(),
        learning.RateCheck(),
        order.OrderCheck(),
        feed.FeedCheck(),
        blank.BlankImageCheck(),
        stored.StoredRecordsCheck(),
        memory.MemoryCheck(),
        agreement.NewsCheck(),
        failed_batch.FailedBatchCheck(),
    ]
