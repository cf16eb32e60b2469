"""Repairs image entries and the box format."""

import os
from typing import Any

import numpy as np

from d2_ddp_guard.core import counted
from d2_ddp_guard.data import ROUNDING_PIXELS, XYWH, Floats, Mask, Table, geometry
from d2_ddp_guard.data.geometry import AS_CENTRED, AS_XYWH, AS_XYXY, BoxReading
from d2_ddp_guard.data.probing import Lookalikes, Probing, probe_all, probe_image
from d2_ddp_guard.data.repair.changes import Repair
from d2_ddp_guard.data.repair.fields import area_of, is_box
from d2_ddp_guard.data.repair.loading import segmentation_of
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, check_boxes

# Left in the file after a stated format was applied, so that stating it again converts nothing twice.
_MARK = "d2_guard_fix"
_STATE_IT = "state it with --box-format"


def image_files(job: Repair) -> None:
    if job.images is None:
        job.doubts.append("image sizes and file names were not looked at; give --images")
        return
    table, _ = job.table()
    entries, lookalikes = job.content["images"], Lookalikes(job.images)
    probes = probe_all(dict(enumerate(table.file_names)), probe_image, Probing(progress=True))
    job.probes |= {table.file_names[row]: probe for row, probe in probes.items()}
    undecided = 0
    for row, probe in probes.items():
        if probe.missing and (found := lookalikes.find(table.file_names[row])):
            reason, meant = found
            job.set(entries[row], "file_name", os.path.relpath(meant, job.images), f"file names corrected: {reason}")
            probe = probe_image(meant)
        declared = tuple(table.sizes[row].tolist())
        if not all(probe.size) or probe.size == declared:
            continue
        swapped = probe.size == declared[::-1]
        if swapped and probe.turned and not _fits_only(table, row, probe.size):
            undecided += 1
        elif swapped or not np.isfinite(declared).all():
            entries[row].update(width=probe.size[0], height=probe.size[1])
            job.changes["swapped image sizes corrected" if swapped else "missing image sizes read from the files"] += 1
    if undecided:
        turned = counted(undecided, "image")
        job.doubts.append(
            f"{turned} with an EXIF rotation: the data does not show whether they were labelled before or after "
            "rotating"
        )


def _fits_only(table: Table, image: int, size: tuple[int, int]) -> bool:
    boxes = table.corners[table.image == image]
    fits, fits_turned = ((geometry.overflow(boxes, np.array(s)) <= ROUNDING_PIXELS).all() for s in (size, size[::-1]))
    return bool(fits and (not fits_turned or not len(boxes)))


def boxes(job: Repair, stated: BoxReading | None) -> None:
    if stated and _MARK in job.content:
        job.doubts.append("--box-format was not applied: the boxes of this file have been converted before")
        stated = None
    table, annotations = job.table()
    faults = check_boxes(table)
    if stated and stated is not AS_XYWH:
        job.content[_MARK] = {"schema": 1, "boxes_were": stated.name}
    if any(fault.finding.rule == BBOX_NORMALIZED.id and fault.finding.severity == "error" for fault in faults):
        return _scale(job, table, annotations, stated)
    if stated:
        return _convert(job, annotations, ~table.no_rows(), stated, table.boxes)
    for verdict in (fault.verdict for fault in faults if fault.verdict):
        if verdict.mixed:
            job.doubts.append(
                f"only some boxes are {verdict.actual.name}; convert those in the file or script that they came from"
            )
        elif not verdict.certain:
            job.doubts.append(f"the boxes seem to be {verdict.actual.name}, but nothing proves it; {_STATE_IT}")
        elif verdict.ambiguous:
            job.doubts.append(f"the boxes are not XYWH, but more than one format fits them; {_STATE_IT}")
        else:
            _convert(job, annotations, ~table.no_rows(), verdict.actual, table.boxes)


def _scale(job: Repair, table: Table, annotations: list[Any], stated: BoxReading | None) -> None:
    sizes = np.tile(table.object_sizes, 2)
    rows = np.isfinite(sizes).all(axis=1) & (np.abs(table.boxes) <= 1.05).all(axis=1)
    if (reading := stated or _format_of_fractions(table, rows)) is None:
        job.doubts.append(f"the boxes are fractions of the image, but more than one format fits them; {_STATE_IT}")
        return
    for row in np.flatnonzero(rows).tolist():
        parts = segmentation_of(annotations[row])
        if table.masks and (table.masks.extents[row] <= 1.05).all() and isinstance(parts, list):
            scaled = [(np.reshape(part, (-1, 2)) * sizes[row, :2]).round(3).ravel().tolist() for part in parts]
            job.set(annotations[row], "segmentation", scaled, "normalised polygons scaled to pixels")
    pixels = reading.to_corners(table.boxes) * sizes
    _convert(job, annotations, rows, AS_XYXY, pixels, f"normalised {reading.name} boxes scaled to pixels, as XYWH")


def _format_of_fractions(table: Table, rows: Mask) -> BoxReading | None:
    """Returns the one reading that matches the masks, or without masks, the one under which all boxes fit."""
    extents = np.full((rows.sum(), 4), np.nan) if table.masks is None else table.masks.extents[rows]
    are_fractions = (extents <= 1.05).all(axis=1, keepdims=True)
    extents = np.where(are_fractions, extents, extents / np.tile(table.object_sizes[rows], 2))
    masked = np.isfinite(extents).all(axis=1)

    def fits(reading: BoxReading) -> bool:
        xyxy = reading.to_corners(table.boxes[rows])
        if masked.any():
            return bool((geometry.paired_iou(xyxy[masked], extents[masked]) > 0.7).mean() > 0.8)
        return bool(((xyxy > -0.01) & (xyxy < 1.01)).all() and (geometry.sides(xyxy) >= 0).all())

    fitting = [reading for reading in (AS_XYWH, AS_XYXY, AS_CENTRED) if fits(reading)]
    return fitting[0] if len(fitting) == 1 else None


def _convert(job: Repair, annotations: Any, rows: Mask, reading: BoxReading, stored: Floats, change: str = "") -> None:
    if reading is AS_XYWH:
        return
    with np.errstate(invalid="ignore"):
        xyxy = reading.to_corners(stored)
        xywh = np.hstack([xyxy[:, :2], geometry.sides(xyxy)]).round(6)
    for row in np.flatnonzero(rows).tolist():
        each = annotations[row]
        if not is_box(before := each.get("bbox")):
            continue
        after = [int(number) if number.is_integer() else number for number in xywh[row].tolist()]
        job.set(each, "bbox", after, change or f"boxes converted from {reading.name} to XYWH")
        if "bbox_mode" in each:
            each["bbox_mode"] = XYWH
        has_area = type(area := each.get("area")) in (int, float)
        if has_area and before[2:] != after[2:] and (area < 1 or np.isclose(area, before[2] * before[3], rtol=1e-3)):
            job.set(each, "area", area_of(each), '"area" that came from the misread box computed again')
