"""The extent of a mask, as evidence about its box."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def mask_extent(segmentation: Any) -> Sequence[float] | None:
    """The XYXY extent of polygons or of an RLE. None if there is no mask, or it cannot be read."""
    try:
        if isinstance(segmentation, Mapping):
            extent = _rle_extent(segmentation)
        elif isinstance(segmentation, list) and segmentation:
            points = np.concatenate([np.asarray(part, dtype=float).reshape(-1, 2) for part in segmentation])
            extent = [*points.min(axis=0), *points.max(axis=0)]
        else:
            return None
    except (ValueError, TypeError, KeyError, OverflowError, ImportError):
        return None
    has_area = np.isfinite(extent).all() and extent[2] > extent[0] and extent[3] > extent[1]
    return extent if has_area else None


def _rle_extent(rle: Mapping[str, Any]) -> list[float]:
    from pycocotools import mask as coco_mask

    height, width = rle["size"]
    if height <= 0 or width <= 0:
        raise ValueError("pycocotools would divide by zero")
    encoded: Any = dict(rle)
    if isinstance(rle["counts"], list):
        encoded = coco_mask.frPyObjects(encoded, height, width)
    x, y, box_width, box_height = coco_mask.toBbox(encoded)
    return [x, y, x + box_width, y + box_height]
