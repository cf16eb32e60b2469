"""Warns where the numbers of an export fit another reading as well as the one that was taken."""

from collections.abc import Iterator, Sequence

import numpy as np

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data import ROUNDING_PIXELS, Floats, geometry
from d2_ddp_guard.data.readers.export import Export, Item
from d2_ddp_guard.data.readers.yolo import YOLO
from d2_ddp_guard.data.rules import exports

_FEWEST_POSES, _POSE_SHARE = 3, 0.9


def check_guesses(name: str, parts: Sequence[Export]) -> Iterator[Finding]:
    items = [item for part in parts for item in part.items]
    if _fit_both_readings([item for item in items if item.labels.rival]):
        labels = next(item.labels for item in items if item.labels.rival)
        assert labels.reading is not None and labels.rival is not None
        yield exports.two_box_formats(name, labels.reading, labels.rival, parts[0].fix_command("--box-format"))
    if parts[0].format is YOLO and (keypoints := _keypoints_of_a_pose(items)):
        yield exports.poses_as_polygons(name, keypoints)


def _fit_both_readings(items: Sequence[Item]) -> bool:
    """True if no box is inverted or leaves its image under either reading."""
    has_boxes = False
    for item in items:
        if not (objects := item.objects):
            continue
        has_boxes, labels = True, item.labels
        size = np.array((labels.whole, labels.whole) if labels.whole else item.size or (np.inf, np.inf))
        slack = ROUNDING_PIXELS / 100 if labels.whole else ROUNDING_PIXELS
        boxes = np.array([shape.box for shape in objects], dtype=np.float64)
        for corners in (each.to_corners(boxes) for each in (labels.reading, labels.rival) if each):
            if (geometry.sides(corners) <= 0).any() or (geometry.overflow(corners, size) > slack).any():
                return False
    return has_boxes


def _keypoints_of_a_pose(items: Sequence[Item]) -> int:
    """Returns how many keypoints the polygons have, if they are really a centre, a size and points inside that box."""
    outlines: list[Sequence[float]] = []
    for shape in (shape for item in items for shape in item.objects):
        if not shape.polygons or (outlines and len(shape.polygons[0]) != len(outlines[0])):
            return 0
        outlines.append(shape.polygons[0])
    if len(outlines) < _FEWEST_POSES:
        return 0
    points: Floats = np.array(outlines).reshape(len(outlines), -1, 2)
    is_inside = (np.abs(points - points[:, :1]) <= 0.6 * points[:, 1:2]).all(axis=2)
    holds_its_points = (is_inside | (points == 0).all(axis=2))[:, 2:].all(axis=1)
    # The second point of a true polygon lies near the others. A width and a height, taken for a point, need not.
    is_pose = holds_its_points.mean() >= _POSE_SHARE and is_inside[:, 1].mean() < 0.5
    return points.shape[1] - 2 if is_pose else 0
