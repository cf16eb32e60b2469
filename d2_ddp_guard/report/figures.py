"""Lays boxes over a picture, in the units of an SVG. Margins show the boxes that leave the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from d2_ddp_guard.core import counted
from d2_ddp_guard.data.summary import View
from d2_ddp_guard.report.pictures import Picture

_SPAN, _PAD = 400.0, 6.0
_WIDEST_MARGIN = 0.4
"""Of the image's longer side. A box that goes further runs off the figure."""
_MOST_BOXES, _MOST_LABELS, _TINY, _LETTER_WIDTH = 60, 10, 5.0, 7.5
_LARGEST = 1e9

Points = list[tuple[float, float]]


@dataclass
class Outline:
    points: str
    kind: str
    """One of "sound", "faulty" and "mended"."""
    title: str
    label: tuple[float, float, str] | None
    ring: tuple[float, float] | None
    """Around a box that is too small to see, or at the edge nearest to one that is off the figure."""


@dataclass
class Figure:
    caption: str
    picture: Picture | None
    guilty: bool = False
    notes: list[str] = field(default_factory=list)
    extent: tuple[float, float] = (0, 0)
    frame: tuple[float, float, float, float] = (0, 0, 0, 0)
    """Where the image lies: x, y, width and height."""
    panels: list[tuple[str, list[Outline]]] = field(default_factory=list)


def draw(
    caption: str,
    picture: Picture | str,
    size: Sequence[float] | None,
    views: Sequence[View],
    labels: Sequence[str] = (),
    faulty: Sequence[int] = (),
    objects: int = 0,
) -> Figure:
    """Lays boxes over a picture, in the units of an SVG. Margins show the boxes that leave the image.

    `size` is what the boxes' numbers refer to. A second view shows the faulty boxes mended.
    """
    figure = Figure(caption, picture if isinstance(picture, Picture) else None)
    if isinstance(picture, str):
        figure.notes.append(f"No picture: {picture}.")
    if size is None or not all(1 <= side < _LARGEST for side in size):
        size = figure.picture.size if figure.picture else None
    if size is None:
        return figure
    boxes, marked = views[0].boxes, set(faulty)
    shown = sorted(range(len(boxes)), key=lambda at: at not in marked)[:_MOST_BOXES]
    names = {at: labels[at][:60] if at < len(labels) else "" for at in shown}
    shapes = [
        {at: points for at in shown if at < len(view.boxes) and (points := _corners(view.boxes[at]))} for view in views
    ]
    canvas = _Canvas(size, [point for view in shapes for points in view.values() for point in points])
    figure.extent, figure.frame = canvas.extent, canvas.frame
    for view, drawn, kind in zip(views, shapes, ("faulty", "mended"), strict=False):
        labelled = [at for at in drawn if at in marked or len(drawn) <= _MOST_LABELS][:_MOST_LABELS]
        outlines = [
            canvas.outline(points, kind if at in marked else "sound", names[at], view.boxes[at], at in labelled)
            for at, points in reversed(drawn.items())
        ]
        figure.panels.append((view.title, outlines))
    if lost := [at for at in shown if at not in shapes[0] and boxes[at]]:
        at, fault = lost[0], "faulty " if lost[0] in marked else ""
        figure.notes.append(
            f"{counted(len(lost), 'box')} cannot be drawn, such as the {fault}{names[at]} {_numbers(boxes[at])}."
        )
    if rotated := sum(not boxes[at] for at in shown):
        figure.notes.append(f"Not drawn: {counted(rotated, 'rotated box')}.")
    if max(objects, len(boxes)) > len(shown):
        figure.notes.append(f"{len(shown)} of its {max(objects, len(boxes)):,} boxes are shown.")
    return figure


class _Canvas:
    def __init__(self, size: Sequence[float], points: Points) -> None:
        width, height = size
        margin = _WIDEST_MARGIN * max(size)
        xs, ys = [0.0, width, *(x for x, _ in points)], [0.0, height, *(y for _, y in points)]
        self._left, self._top = max(min(xs), -margin), max(min(ys), -margin)
        across, down = min(max(xs), width + margin) - self._left, min(max(ys), height + margin) - self._top
        self._scale = _SPAN / max(across, down)
        self.extent = across * self._scale + 2 * _PAD, down * self._scale + 2 * _PAD
        self.frame = *self._place(0, 0), width * self._scale, height * self._scale

    def outline(self, points: Points, kind: str, name: str, box: Sequence[float], labelled: bool) -> Outline:
        placed = [self._place(x, y) for x, y in points]
        xs, ys = ([min(max(point[axis], _PAD), self.extent[axis] - _PAD) for point in placed] for axis in (0, 1))
        is_tiny = max(max(xs) - min(xs), max(ys) - min(ys)) < _TINY
        text = name if len(name) <= 20 else name[:19] + "…"
        x = max(2.0, min(min(xs) + 3, self.extent[0] - _LETTER_WIDTH * len(text)))
        y = min(ys) - (13 if is_tiny else 4) if min(ys) > 26 else min(ys) + (26 if is_tiny else 14)
        return Outline(
            points=" ".join(f"{min(max(x, -1e5), 1e5):.1f},{min(max(y, -1e5), 1e5):.1f}" for x, y in placed),
            kind=kind,
            title=f"{name} {_numbers(box)}".strip(),
            label=(x, y, text) if labelled and text else None,
            ring=(xs[0], ys[0]) if is_tiny and kind != "sound" else None,
        )

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return (x - self._left) * self._scale + _PAD, (y - self._top) * self._scale + _PAD


def _corners(box: Sequence[float]) -> Points | None:
    if len(box) not in (4, 5) or not all(abs(number) < _LARGEST for number in box):
        return None
    if len(box) == 4:
        return [(box[0], box[1]), (box[2], box[1]), (box[2], box[3]), (box[0], box[3])]
    x, y, width, height, degrees = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))  # anticlockwise, with y down
    offsets = [(across * width / 2, down * height / 2) for across, down in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    return [(x + dx * cos + dy * sin, y - dx * sin + dy * cos) for dx, dy in offsets]


def _numbers(box: Sequence[float]) -> str:
    return f"[{', '.join(f'{number:.5g}' for number in box[:5])}]"
