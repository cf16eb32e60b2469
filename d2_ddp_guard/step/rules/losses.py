"""Losses and predictions that are not finite."""

import math
from collections.abc import Mapping

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.words import listed

LOSS_NOT_FINITE = Rule(
    "loss-not-finite",
    "error",
    cause="A batch gives a loss term that is NaN or infinite.",
    unguarded="Rank 0 alone raises `Loss became infinite or NaN`, naming no rank or image, and the others "
    "apply the update.",
    remedy="Look at the images that the finding names. If the loss was rising, lower the learning rate.",
)
TRAINING_DIVERGED = Rule(
    "training-diverged",
    "error",
    cause="The model's predictions are NaN or infinite.",
    unguarded="`Predicted boxes or scores contain Inf/NaN. Training has diverged.`",
    remedy="Lower the learning rate, lengthen the warm-up or clip the gradients, and look at the named images.",
)

_FIX = (
    "if the loss was rising before this step, lower the learning rate, lengthen the warm-up or clip the "
    "gradients; if it was not, look at these images and their annotations, and for a division by zero or "
    "a log(0) in your own layers"
)


def check_losses(losses: Mapping[str, float]) -> list[Finding]:
    bad = {name: value for name, value in losses.items() if not math.isfinite(value)}
    if not bad:
        return []
    finite = [f"{name} {value:.4g}" for name, value in losses.items() if name not in bad]
    return [
        LOSS_NOT_FINITE.finding(
            f"the loss is not finite: {listed([f'{name} is {value}' for name, value in bad.items()])}",
            count=len(bad),
            evidence=[f"the other terms: {listed(finite, 10)}"] if finite else [],
            fix=_FIX,
        )
    ]


def predictions_not_finite(where: str) -> Finding:
    return TRAINING_DIVERGED.finding(f"the predictions in {where} are NaN or infinite", fix=_FIX)
