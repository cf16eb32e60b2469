"""The images behind a finding's examples, with their boxes: enough to draw them, and no pixels."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import XYWHA, Fault, Floats, Ints, Mask, Table
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, check_boxes
from d2_ddp_guard.data.rules.images import IMAGE_MISSING, IMAGE_UNREADABLE
from d2_ddp_guard.data.rules.masks import BOX_MASK_DISAGREE

_MOST_IMAGES, _MOST_BOXES, _LONGEST_LABEL, _LONGEST_PATH = 3, 60, 60, 4096
NOTHING_TO_SEE = frozenset({IMAGE_MISSING.id, IMAGE_UNREADABLE.id})


class View(msgspec.Struct):
    """One reading of an image's boxes."""

    title: str
    boxes: list[list[float]]
    """XYXY in pixels, or centre, sides and angle. They may be NaN."""


class Exhibit(msgspec.Struct):
    rule: str
    message: str
    """With `rule`, it names the finding."""
    file_name: str | None
    size: tuple[float, float]
    """Width and height; NaN if unknown."""
    objects: int
    """In the image. Not all may be here."""
    labels: list[str]
    faulty: list[int]
    as_read: View
    as_meant: View | None = None


def exhibits_of(fault: Fault) -> Iterator[Exhibit]:
    finding, table = fault.finding, fault.table
    if finding.rule in NOTHING_TO_SEE or not any("file_name" in example for example in finding.examples):
        return
    verdict = fault.verdict
    telling = fault.rows if verdict is None else verdict.telling
    faulty = telling if verdict is None or verdict.mixed else fault.rows
    images = table.image[np.flatnonzero(telling)[: _MOST_IMAGES * _MOST_BOXES]].tolist()
    for image in list(dict.fromkeys(images or fault.images[:_MOST_IMAGES] or _named(table, finding)))[:_MOST_IMAGES]:
        yield _exhibit(fault, image, faulty)


def faults_behind(table: Table, findings: Sequence[Finding]) -> list[Fault]:
    """For findings about `table` that have come without their objects."""
    illustrated = [finding for finding in findings if finding.examples]
    of_boxes = check_boxes(table) if illustrated else []
    return [
        next((fault for fault in of_boxes if fault.finding == finding), Fault(finding, table.no_rows(), table))
        for finding in illustrated
    ]


def class_label(names: Sequence[Any] | None, category: float) -> str:
    if not np.isfinite(category):
        return "no class"
    if names is not None and float(category).is_integer() and 0 <= category < len(names):
        name = str(names[int(category)])
        return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"
    return f"class {category:.10g}"


def _named(table: Table, finding: Finding) -> list[int]:
    names = {name for example in finding.examples if isinstance(name := example.get("file_name"), str)}
    return [row for row, name in enumerate(table.file_names) if isinstance(name, str) and name in names]


def _exhibit(fault: Fault, image: int, faulty: Mask) -> Exhibit:
    table, name = fault.table, fault.table.file_names[image]
    inside = np.flatnonzero(table.image == image)
    rows = inside[np.argsort(~faulty[inside], kind="stable")][:_MOST_BOXES]
    as_read, as_meant = _views(fault, rows, faulty[rows])
    width, height = table.sizes[image].tolist()
    return Exhibit(
        rule=fault.finding.rule,
        message=fault.finding.message,
        file_name=os.fsdecode(name)[:_LONGEST_PATH] if isinstance(name, (str, bytes, os.PathLike)) else None,
        size=(width, height),
        objects=len(inside),
        labels=[class_label(table.class_names, category) for category in table.categories[rows].tolist()],
        faulty=np.flatnonzero(faulty[rows]).tolist(),
        as_read=as_read,
        as_meant=as_meant,
    )


def _views(fault: Fault, rows: Ints, faulty: Mask) -> tuple[View, View | None]:
    table, verdict, corners = fault.table, fault.verdict, fault.table.corners[rows]
    # A table keeps no angle, and the box without it would be drawn in the wrong place.
    rotated = table.modes[rows] == XYWHA

    def view(title: str, boxes: Floats) -> View:
        shown = np.where(faulty[:, None], boxes, corners).round(3).tolist()
        return View(title, [[] if is_rotated else box for box, is_rotated in zip(shown, rotated, strict=True)])

    if fault.finding.rule == BBOX_MODE_MISMATCH.id and verdict is not None:
        doubt = "one reading that fits" if verdict.ambiguous else "as they are stored"
        return (
            view(f"Read as {verdict.declared.name}, as detectron2 does", corners),
            view(f"Read as {verdict.actual.name}, {doubt}", verdict.actual.to_corners(table.boxes[rows])),
        )
    if fault.finding.rule == BBOX_NORMALIZED.id:
        scaled = corners * np.tile(table.sizes[table.image[rows]], 2)
        return view("Read as pixels, as detectron2 does", corners), view("Scaled by the image's size", scaled)
    if fault.finding.rule == BOX_MASK_DISAGREE.id and table.masks is not None:
        return view("The boxes", corners), view("The extents of their masks", table.masks.extents[rows])
    return view("", corners), None
