"""Recognises a learning-rate range test, which raises the rate until training diverges and then starts again."""

import math
from dataclasses import dataclass

_FEWEST_RISES, _SMALLEST_GROWTH = 3, 30.0
_MOST_UNEVEN = 1.5
"""The largest ratio between two rises, on a log scale. It admits a list such as 1e-4, 3e-4, 1e-3."""


@dataclass
class RateRamp:
    """Follows the learning rate for as long as it grows by one constant factor.

    Linear, quadratic and cosine warm-ups grow by ever smaller factors, so they do not count.
    """

    _first: float = 0.0
    latest: float = 0.0
    _rises: int = 0
    _smallest_rise: float = math.inf
    _largest_rise: float = 0.0
    _rose_in: int = 0
    _longest_wait: int = 0

    def note(self, rate: float, step: int) -> None:
        """Records the learning rate of an update, and the number of the step that makes it."""
        if rate == self.latest:
            return
        rise = math.log(rate / self.latest) if rate > self.latest > 0 else 0.0
        smallest, largest = min(self._smallest_rise, rise), max(self._largest_rise, rise)
        if rise and largest <= _MOST_UNEVEN * smallest:
            self._rises, self._smallest_rise, self._largest_rise = self._rises + 1, smallest, largest
            self._longest_wait = max(self._longest_wait, step - self._rose_in)
        else:
            self._first, self._rises, self._longest_wait = rate, 0, 0
            self._smallest_rise, self._largest_rise = math.inf, 0.0
        self.latest, self._rose_in = rate, step

    def is_range_test(self, step: int) -> bool:
        """True if the rate has grown far, and has not been constant for longer than it was between earlier rises."""
        has_grown = self._rises >= _FEWEST_RISES and self.latest >= _SMALLEST_GROWTH * self._first
        return has_grown and step - self._rose_in <= self._longest_wait + 1

    @property
    def span(self) -> tuple[float, float]:
        """The first and the latest learning rate of the current ramp."""
        return self._first, self.latest
