"""Finds corners that a converter wrote into a format of centres, such as YOLO's."""

from collections.abc import Iterator

import numpy as np

from d2_ddp_guard.data import ROUNDING_PIXELS, Fault, Floats, Mask, MaskKind, Table, file_fault, geometry
from d2_ddp_guard.data.geometry import AS_CENTRED, AS_XYWH, AS_XYXY
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH

_FAR_OUTSIDE = 0.1
_FEWEST_MISFITS, _MISFIT_SHARE = 8, 0.1


def check_centres(table: Table, usable: Mask) -> Iterator[Fault]:
    """Yields a fault if numbers that are stored as centres fit their images only as corners.

    `table` holds the corners that its stored numbers give as centre and size.
    """
    rows = np.flatnonzero(usable & (table.masks is None or table.masks.kind == MaskKind.NONE))
    corners, sizes = table.corners[rows], table.object_sizes[rows]
    sides = geometry.sides(corners)
    stored = np.hstack([corners[:, :2] + sides / 2, sides])
    far = (geometry.overflow(corners, sizes) > np.maximum(_FAR_OUTSIDE * sides, ROUNDING_PIXELS)).any(axis=1)
    if far.sum() < max(_FEWEST_MISFITS, _MISFIT_SHARE * len(rows)):
        return
    misfits = {reading: _misfits(reading.to_corners(stored), sizes) for reading in (AS_XYXY, AS_XYWH)}
    actual = min(misfits, key=misfits.__getitem__)
    if misfits[actual] <= far.sum() / 8:
        yield file_fault(
            table,
            BBOX_MODE_MISMATCH,
            f"the boxes of {table.name} are {actual.layout}, but its format has {AS_CENTRED.layout}",
            rows=table.rows_at(rows),
            count=len(rows),
            evidence=[
                f"read as centres, {far.sum():,} of {len(rows):,} boxes are far outside their image; "
                f"read as {actual.name}, {misfits[actual] or 'none'} would not fit"
            ],
            examples=table.examples(table.rows_at(rows[far])),
        )


def _misfits(corners: Floats, sizes: Floats) -> int:
    is_outside = geometry.overflow(corners, sizes) > ROUNDING_PIXELS
    return int(((geometry.sides(corners) < 0) | is_outside).any(axis=1).sum())
