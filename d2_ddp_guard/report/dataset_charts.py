"""The charts of a dataset: objects by class, and their sizes against the anchors."""

import math
from dataclasses import dataclass
from statistics import median

from d2_ddp_guard.data.summary import MOST_ANCHORS, MOST_CLASSES, MOST_POINTS, ClassCount, Classes, Sizes
from d2_ddp_guard.report import axes

_COMMONEST, _RAREST, _HEIGHT = 14, 6, 400

Pairs = list[tuple[float, float]]


@dataclass
class Bars:
    classes: Classes
    first: list[tuple[ClassCount, float]]
    """With each bar's length, in per cent."""
    last: list[tuple[ClassCount, float]]
    between: int
    rest: list[ClassCount]
    """All that are known, if the bars do not show them all."""


class Scatter:
    height = _HEIGHT

    def __init__(self, objects: Pairs, missed: Pairs, anchors: Pairs, reached: float | None) -> None:
        everything = objects + missed
        sides = [side for pair in everything + anchors for side in pair]
        self.x = x = axes.logarithmic(sides, axes.LEFT, axes.RIGHT, 2)
        self.y = y = axes.logarithmic(sides, _HEIGHT - axes.BELOW, axes.TOP, 2)
        self.objects, self.missed = self._dots(objects), self._dots(missed)
        self.anchors = [(x.place(width), y.place(height), f"{width:.0f}x{height:.0f}") for width, height in anchors]
        self.reached, self.count = reached, len(everything)
        self.middle = " by ".join(f"{round(median(column), 1):g}" for column in zip(*everything, strict=True))

    def _dots(self, pairs: Pairs) -> str:
        return "".join(f"M{self.x.place(width)} {self.y.place(height)}h0" for width, height in pairs)


def bars_of(classes: Classes) -> Bars | None:
    counts = classes.counts[:MOST_CLASSES]
    if not counts:
        return None
    most = max(1, *(each.objects for each in counts))
    bars = [(each, max(0, each.objects) * 1000 // most / 10) for each in counts]
    if len(bars) <= _COMMONEST + _RAREST:
        return Bars(classes, bars, [], 0, [])
    return Bars(classes, bars[:_COMMONEST], bars[-_RAREST:], classes.total - _COMMONEST - _RAREST, counts)


def scatter_of(sizes: Sizes) -> Scatter | None:
    objects, missed = _sound(sizes.objects, MOST_POINTS), _sound(sizes.missed, MOST_POINTS)
    return Scatter(objects, missed, _sound(sizes.anchors, MOST_ANCHORS), sizes.reached) if objects or missed else None


def _sound(pairs: Pairs, most: int) -> Pairs:
    return [pair for pair in pairs[:most] if all(0 < side < math.inf for side in pair)]
