"""The charts of a dataset: objects by class, and their sizes against the anchors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from d2_ddp_guard.data.summary import MOST_ANCHORS, MOST_CLASSES, MOST_POINTS, ClassCount, Classes, Sizes
from d2_ddp_guard.report import axes
from d2_ddp_guard.report.axes import Axis

_COMMONEST, _RAREST, _HEIGHT = 14, 6, 400


@dataclass
class Bars:
    classes: Classes
    first: list[tuple[ClassCount, float]]
    """With each bar's length, in per cent."""
    last: list[tuple[ClassCount, float]]
    between: int
    rest: list[ClassCount]
    """All that are known, if the bars do not show them all."""


@dataclass
class Scatter:
    x: Axis
    y: Axis
    objects: str
    missed: str
    anchors: list[tuple[float, float, str]]
    reached: float | None
    count: int
    middle: str
    height: int = _HEIGHT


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
    anchors, everything = _sound(sizes.anchors, MOST_ANCHORS), objects + missed
    if not everything:
        return None
    sides = [side for pair in everything + anchors for side in pair]
    x = axes.logarithmic(sides, axes.LEFT, axes.RIGHT, 2)
    y = axes.logarithmic(sides, _HEIGHT - axes.BELOW, axes.TOP, 2)

    def dots(pairs: Sequence[tuple[float, float]]) -> str:
        return "".join(f"M{x.place(width)} {y.place(height)}h0" for width, height in pairs)

    return Scatter(
        x,
        y,
        objects=dots(objects),
        missed=dots(missed),
        anchors=[(x.place(width), y.place(height), f"{width:.0f}x{height:.0f}") for width, height in anchors],
        reached=sizes.reached,
        count=len(everything),
        middle=" by ".join(f"{round(median(column), 1):g}" for column in zip(*everything, strict=True)),
    )


def _sound(pairs: Sequence[tuple[float, float]], most: int) -> list[tuple[float, float]]:
    return [pair for pair in pairs[:most] if all(0 < side < math.inf for side in pair)]
