"""Loss, gradient norm and learning rate over the recent steps, and over the whole run."""

import math
from collections import Counter, namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from statistics import median_low

from d2_ddp_guard.core import counted
from d2_ddp_guard.report import axes
from d2_ddp_guard.report.axes import Axis
from d2_ddp_guard.stored.runs import RAISE_PRECISION, ROLL_BACK, SKIP, Recovery, Step
from d2_ddp_guard.stored.training import Spread, Stretch

Range = dict[int, tuple[float, float]]
"""By iteration, the least and the greatest finite value."""

_HEIGHT, _MOST_TERMS = 230, 6
_LOGARITHMIC_FROM = 50
"""The greatest value over the median: beyond this, a linear axis would flatten all before the blow-up."""
_LAST_ITERATION, _LASTING = 10**15, 7

Series = list[tuple[int, float]]
Line = namedtuple("Line", "name path last")
Mark = namedtuple("Mark", "place back_to title")
"""A recovery on a chart. `back_to` is the place that a rollback went back to, and otherwise equals `place`."""

_REMEDIES = {SKIP: "batch skipped", RAISE_PRECISION: "run again without float16", ROLL_BACK: "rolled back"}


@dataclass
class Histories:
    """The recent steps of many ranks: one rank's in full, and the range of all."""

    wanted_rank: int | None = None
    """The one to keep in full, if it turns up. Otherwise the first is kept."""
    rank: int | None = None
    steps: Sequence[Step] = ()
    count: int = 0
    losses: Range = field(default_factory=dict)
    gradient_norms: Range = field(default_factory=dict)

    def add(self, rank: int, steps: Sequence[Step]) -> None:
        if not steps:
            return
        self.count += 1
        if self.rank is None or rank == self.wanted_rank:
            self.rank, self.steps = rank, steps
        for step in steps:
            _widen(self.losses, step.iteration, total_loss(step))
            _widen(self.gradient_norms, step.iteration, step.gradient_norm)


def total_loss(step: Step) -> float | None:
    return sum(step.losses.values()) if step.losses else None


def _widen(extremes: Range, iteration: int, value: float | None) -> None:
    if value is not None and math.isfinite(value):
        low, high = extremes.get(iteration, (value, value))
        extremes[iteration] = min(low, value), max(high, value)


class Curves:
    height = _HEIGHT

    def __init__(
        self,
        title: str,
        x: Axis,
        lines: list[tuple[str, Series]],
        band: Range,
        skipped: list[float],
        recoveries: Sequence[Recovery],
        ceiling: float = math.inf,
    ) -> None:
        """The scale ends at `ceiling`, and what lies above it is marked."""
        band = {iteration: each for iteration, each in sorted(band.items()) if x.low <= iteration <= x.high}
        values = [value for _, series in lines for _, value in series if math.isfinite(value)]
        values += [value for extremes in band.values() for value in extremes]
        main_line = lines[0][1]
        self.title, self.x, self.skipped = title, x, skipped
        self.recoveries = _marks_of(recoveries, x)
        self.has_rollbacks = any(mark.back_to != mark.place for mark in self.recoveries)
        above = {iteration: high for iteration, (_, high) in band.items() if high > ceiling}
        self.off_scale = sorted({x.place(iteration) for iteration in above})
        self.highest = f"{max(above.values()):.4g}" if above else ""
        self.y = _value_axis(
            [min(value, ceiling) for value in values], [value for _, value in main_line if 0 < value < math.inf]
        )
        self.lines = [Line(name, _path(series, x, self.y), f"{series[-1][1]:.4g}") for name, series in lines]
        self.band = _outline(band, x, self.y)
        """The outline of the range over all ranks."""
        broken = [iteration for iteration, value in main_line if not math.isfinite(value)]
        self.not_finite = sorted({float(round(x.place(iteration))) for iteration in broken})
        self.ends_not_finite = not math.isfinite(main_line[-1][1])
        self.summary = f"Not finite at iteration {broken[-1]:,}" if broken else ""
        if len(broken) > 1:
            self.summary += f", and at {counted(len(broken) - 1, 'step')} before it, from iteration {broken[0]:,}"


def curves_of(
    steps: Sequence[Step], all_ranks: Histories | None = None, recoveries: Sequence[Recovery] = ()
) -> list[Curves]:
    steps = sorted((step for step in steps if abs(step.iteration) < _LAST_ITERATION), key=lambda step: step.iteration)
    if not steps:
        return []
    ranges = all_ranks if all_ranks and all_ranks.count > 1 else Histories()
    names = Counter(name for step in steps for name in step.losses)
    broken = {name for step in steps for name, value in step.losses.items() if not math.isfinite(value)}
    terms = sorted(names, key=lambda name: name not in broken)[:_MOST_TERMS] if len(names) > 1 else []

    def series(read: Callable[[Step], float | None]) -> Series:
        return [(step.iteration, value) for step in steps if (value := read(step)) is not None]

    losses = [(next(iter(names)) if len(names) == 1 else "total", series(total_loss))]
    losses += [(name, [(step.iteration, step.losses[name]) for step in steps if name in step.losses]) for name in terms]
    charts = [
        ("Loss", losses, ranges.losses),
        ("Gradient norm", [("norm", series(lambda step: step.gradient_norm))], ranges.gradient_norms),
        ("Learning rate", [("rate", series(lambda step: step.learning_rate))], {}),
    ]
    x = axes.linear([steps[0].iteration, steps[-1].iteration], axes.LEFT, axes.RIGHT, whole=True)
    recoveries = [each for each in recoveries if each.iteration >= steps[0].iteration]
    skipped = sorted({x.place(step.iteration) for step in steps if step.skipped})
    return [Curves(title, x, lines, band, skipped, recoveries) for title, lines, band in charts if lines[0][1]]


def whole_curves_of(stretches: Sequence[Stretch], recoveries: Sequence[Recovery] = ()) -> list[Curves]:
    """Returns charts whose lines are the means of the stretches, and whose bands are their extremes."""
    stretches = sorted((each for each in stretches if abs(each.last) < _LAST_ITERATION), key=lambda each: each.last)
    if not stretches:
        return []
    x = axes.linear([stretches[0].last, stretches[-1].last], axes.LEFT, axes.RIGHT, whole=True)

    def spreads(read: Callable[[Stretch], Spread | None]) -> dict[int, Spread]:
        found = ((each.last, read(each)) for each in stretches)
        return {at: each for at, each in found if each and math.isfinite(each.mean + each.low + each.high)}

    names = list(dict.fromkeys(name for each in stretches for name in each.terms))[:_MOST_TERMS]
    losses = [(names[0] if len(names) == 1 else "total", spreads(lambda each: each.loss))]
    losses += [(name, spreads(partial(_term, name))) for name in names if len(names) > 1]
    charts = []
    for title, lines, has_spikes in (
        ("Loss", losses, True),
        ("Gradient norm", [("norm", spreads(lambda each: each.gradient_norm))], True),
        ("Learning rate", [("rate", spreads(lambda each: each.learning_rate))], False),
    ):
        if main := lines[0][1]:
            means = [(name, [(at, each.mean) for at, each in line.items()]) for name, line in lines if line]
            band = {at: (each.low, each.high) for at, each in main.items()} if has_spikes else {}
            charts.append(Curves(title, x, means, band, [], recoveries, _ceiling([high for _, high in band.values()])))
    return charts


def _marks_of(recoveries: Sequence[Recovery], x: Axis) -> list[Mark]:
    """Returns one mark for each remedy in each column of the chart."""
    marks = {}
    for each in recoveries:
        if each.remedy in _REMEDIES and 0 <= each.iteration <= x.high:
            start = each.iteration if each.back_to is None else max(0, min(each.back_to, each.iteration))
            where = "" if each.back_to is None else f" to {start:,}"
            title = f"Iteration {each.iteration:,}: {_REMEDIES[each.remedy]}{where}, for {each.rule}"
            mark = Mark(x.place(max(each.iteration, x.low)), x.place(max(start, x.low)), title)
            marks[round(mark.place), each.remedy] = mark
    return list(marks.values())


def _term(name: str, stretch: Stretch) -> Spread | None:
    return stretch.terms.get(name)


def _ceiling(highs: Sequence[float]) -> float:
    """Returns a top for the scale that a lasting rise reaches, and a spike of a few points does not."""
    lasting = max((median_low(highs[at : at + _LASTING]) for at in range(len(highs) - _LASTING + 1)), default=0.0)
    return 1.25 * lasting if lasting > 0 and max(highs) > 2 * lasting else math.inf


def _value_axis(values: Sequence[float], of_main_line: Sequence[float]) -> Axis:
    bottom = _HEIGHT - axes.BELOW
    if of_main_line and min(values) >= 0:
        usual = min(of_main_line[0], sorted(of_main_line)[len(of_main_line) // 2])
        if max(values) > _LOGARITHMIC_FROM * usual and len(set(of_main_line)) > 1:
            floor = max(min(value for value in values if value > 0), min(of_main_line) / 1000)
            return axes.logarithmic([floor, max(values)], bottom, axes.TOP, 10)
    return axes.linear([0.0, *values], bottom, axes.TOP)


def _path(series: Series, x: Axis, y: Axis) -> str:
    """At most two points to a column, its extremes, so that no spike is lost. A value that is not finite is a gap."""
    parts, pen = [], "M"
    for _, column in groupby(series, key=lambda point: round(x.place(point[0]))):
        points = list(column)
        finite = [point for point in points if math.isfinite(point[1])]
        extremes = {pick(finite, key=lambda point: point[1]) for pick in (min, max)} if finite else ()
        for iteration, value in sorted(extremes):
            # With round caps, a stroke of no length shows a point that stands alone.
            parts.append(f"{pen}{x.place(iteration)} {y.place(value)}{'h0' if pen == 'M' else ''}")
            pen = "L"
        if not math.isfinite(points[-1][1]):
            pen = "M"
    return "".join(parts)


def _outline(band: Mapping[int, tuple[float, float]], x: Axis, y: Axis) -> str:
    upper, lower = [], []
    for place, column in groupby(band.items(), key=lambda item: round(x.place(item[0]))):
        values = [value for _, extremes in column for value in extremes]
        upper.append(f"{place},{y.place(max(values))}")
        lower.append(f"{place},{y.place(min(values))}")
    return " ".join(upper + lower[::-1])
