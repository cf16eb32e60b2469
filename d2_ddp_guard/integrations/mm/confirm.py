"""A transform of the user's may convert boxes or renumber labels, and so mend what looks wrong in a dataset."""

import copy
from typing import Any

from d2_ddp_guard.core import plain
from d2_ddp_guard.integrations.mm.datasets import Source
from d2_ddp_guard.integrations.mm.heads import is_openmmlabs

_IMAGES_TRIED = 8


def transform_that_may_mend(source: Source) -> str | None:
    """The name of the first transform of the user's that changes boxes or labels, or that cannot be tried."""
    own = [index for index, each in enumerate(source.transforms) if not _is_stock(each)]
    if not own:
        return None
    count = len(source.dataset)
    try:
        transforms = copy.deepcopy(source.transforms[: own[-1] + 1])  # one may keep a cache or a counter
        for image in range(0, count, 1 + count // _IMAGES_TRIED):
            results = source.dataset.get_data_info(image)
            for index, transform in enumerate(transforms):
                before = _objects(results) if index in own else None
                results = transform(results)
                if results is None:
                    break
                if index in own and _objects(results) != before:
                    return _name(transform)
    except Exception:
        return _name(source.transforms[own[0]])
    return None


def _is_stock(transform: Any) -> bool:
    """Compose, RandomChoice and the like hold others."""
    held = getattr(transform, "transforms", ())
    return is_openmmlabs(type(transform)) and all(map(_is_stock, held if isinstance(held, (list, tuple)) else [held]))


def _name(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _objects(results: Any) -> str:
    boxes = results.get("gt_bboxes")
    instances = [[each.get("bbox"), each.get("bbox_label")] for each in results.get("instances", ())]
    return str(plain([instances, getattr(boxes, "tensor", boxes), results.get("gt_bboxes_labels")]))
