"""Paired timings, in words."""

import statistics
from collections.abc import Sequence

import numpy as np


def ratio(ours: Sequence[float], stock: Sequence[float]) -> str:
    """The median of the pairs' ratios, with its 95% bootstrap interval and their quartiles."""
    ratios = np.array(ours) / np.array(stock)
    medians = np.median(np.random.default_rng(0).choice(ratios, (2000, len(ratios))), axis=1)
    (low, high), (lower, upper) = np.quantile(medians, [0.025, 0.975]), np.quantile(ratios, [0.25, 0.75])
    return (
        f"{np.median(ratios):.3f} times stock's {1000 * statistics.median(stock):.1f} ms "
        f"(95%: {low:.3f} to {high:.3f}; quartiles {lower:.3f}, {upper:.3f}; {len(ratios)} pairs)"
    )
