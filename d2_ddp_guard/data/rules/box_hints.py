"""Signs of a wrong box format that are too weak, or too particular, for `box_format` to weigh."""

import numpy as np

from d2_ddp_guard.data import ROUNDING_PIXELS, Floats, Mask, geometry
from d2_ddp_guard.data.geometry import AS_CENTRED, AS_XYWH

_FEWEST_OUTSIDE, _FEWEST_NEAR_THE_FAR_EDGES = 3, 10
_MOST_NEAR_TO_FAR = 0.01
_SAME_EDGE_PIXELS = 2.5


def seem_centred(boxes: Floats, sizes: Floats) -> tuple[Mask, str] | None:
    """The boxes that leave their image as XYWH, and the evidence, if centres would explain that.

    A centre is never within half its box of the left or top edge. A corner is there about as often as the
    opposite corner is near the right or bottom edge, unless the scene is lopsided, so this is no proof.
    """
    halves = boxes[:, 2:] / 2
    beyond = AS_XYWH.to_corners(boxes)[:, 2:] - sizes
    outside, near_far_edges = (beyond > ROUNDING_PIXELS).any(axis=1), beyond > -halves
    misfits = int((geometry.overflow(AS_CENTRED.to_corners(boxes), sizes) > ROUNDING_PIXELS).any(axis=1).sum())
    fewest_on_an_axis = near_far_edges.sum(axis=0).min()
    if outside.sum() < _FEWEST_OUTSIDE or fewest_on_an_axis < _FEWEST_NEAR_THE_FAR_EDGES:
        return None
    if misfits > min(_MOST_NEAR_TO_FAR * fewest_on_an_axis, outside.sum() / 8):
        return None
    return outside, (
        f"{near_far_edges.any(axis=1).sum():,} boxes come within half their size of the right or bottom edge, "
        f"and {misfits or 'none'} that close to the left or top"
    )


def converted_twice(xyxy: Floats, extents: Floats, heights: Floats) -> Mask:
    """Boxes whose y1 was taken for a height and added to y0. Resizing and mirroring keep that, and so does clipping."""
    top, bottom = extents[:, 1], extents[:, 3]
    doubled = np.minimum(top + bottom, heights)
    fits = (np.abs(xyxy[:, 1] - top) <= _SAME_EDGE_PIXELS) & (np.abs(xyxy[:, 3] - doubled) <= 2 * _SAME_EDGE_PIXELS)
    # An unclipped box goes on past the edge.
    fits |= (np.abs(xyxy[:, [1, 3]] - np.column_stack([top, top + bottom])) <= 2 * _SAME_EDGE_PIXELS).all(axis=1)
    return np.asarray(fits & (bottom > top) & (xyxy[:, 3] - bottom > 4 * _SAME_EDGE_PIXELS))
