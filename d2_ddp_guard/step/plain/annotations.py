"""Checks the COCO annotations that a dataset like torchvision's holds. Its transforms would hide their format."""

import json
from dataclasses import replace
from itertools import islice
from typing import Any

from d2_ddp_guard.core import Finding, Vocabulary, plain
from d2_ddp_guard.data.readers.coco import table_from_json
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, check_boxes

_MOST_IMAGES = 1000


def check_held_annotations(dataset: Any, terms: Vocabulary) -> list[Finding]:
    """Returns faults of the box format as warnings, since the dataset's own code may well know the format."""
    while not hasattr(dataset, "coco") and hasattr(dataset, "dataset"):  # a loader, or a subset
        dataset = dataset.dataset
    coco = getattr(dataset, "coco", None)
    if not all(hasattr(coco, name) for name in ("imgs", "imgToAnns", "cats")):
        return []
    images = list(islice(coco.imgs.values(), 0, None, 1 + len(coco.imgs) // _MOST_IMAGES))  # type: ignore[union-attr]
    objects = [each for image in images for each in coco.imgToAnns.get(image["id"], ())]  # type: ignore[union-attr]
    sample = {"images": images, "annotations": objects, "categories": list(coco.cats.values())}  # type: ignore[union-attr]
    name = f"the COCO file of {type(dataset).__name__}"
    table = replace(table_from_json(json.dumps(sample, default=plain).encode(), name, name=name), terms=terms)
    doubt = f"the guard takes {type(dataset).__name__} to read [x, y, w, h] in pixels, as COCO has it"
    fix = "unless your dataset's code allows for this, correct the file: see d2-guard check FILE and d2-guard fix"
    return [
        replace(fault.finding, severity="warning", evidence=[*fault.finding.evidence, doubt], fix=fix)
        for fault in check_boxes(table)
        if fault.finding.rule in (BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id)
    ]
