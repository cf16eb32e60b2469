"""Boxes in the wrong format, and single bad boxes."""

from typing import Any

from detectron2.structures import BoxMode
from PIL import Image

from benchmarks.faults.case import Case
from benchmarks.faults.cases import edits as e
from benchmarks.faults.cases.edits import BOXES_ONLY, NAN, box, every, first, objects

FORMAT = "bbox-mode-mismatch"
_MARGIN = 16


def _repeat_an_object(coco: dict[str, Any]) -> None:
    coco["annotations"].append({**coco["annotations"][0], "id": 1000})


def _bare(bbox: Any) -> dict[str, Any]:
    """Hand-built records with neither masks nor areas to tell the format by."""
    return {"records": objects(bbox=bbox, segmentation=...), "config": BOXES_ONLY}


def _pad_right_and_bottom(coco: dict[str, Any]) -> None:
    every("images", width=lambda image: image["width"] + _MARGIN, height=lambda image: image["height"] + _MARGIN)(coco)


def _pad_files(data: Any) -> None:
    for path in (data / "train" / "images").iterdir():
        image = Image.open(path)
        image.crop((0, 0, image.width + _MARGIN, image.height + _MARGIN)).save(path)


PADDED: dict[str, Any] = {"train": _pad_right_and_bottom, "files": _pad_files}
"""A margin, which leaves little overflow to tell a format by."""

CASES = [
    Case("no-bbox-mode", "bbox-mode-missing", "bbox_mode", records=objects(bbox_mode=...)),
    Case("relative-bbox-mode", "bbox-mode-missing", "Relative mode", records=objects(bbox_mode=BoxMode.XYWH_REL)),
    Case("xyxy-in-coco-file", FORMAT, train=every(bbox=e.as_xyxy)),
    Case("xyxy-without-masks", FORMAT, **_bare(e.as_xyxy)),
    Case("xyxy-with-custom-mapper", FORMAT, **_bare(e.as_xyxy), before=e.unchanged),
    Case("xyxy-in-a-third-of-the-file", FORMAT, train=every(step=3, bbox=e.as_xyxy)),
    Case(
        "xyxy-with-ignored-bbox-mode-key",
        FORMAT,
        train=every(bbox=e.as_xyxy, bbox_mode=0, segmentation=...),
        config=BOXES_ONLY,
    ),
    Case(
        "xyxy-inside-the-image-without-masks",
        FORMAT,
        train=e.doubled_sizes,
        files=e.on_large_canvas,
        **_bare(e.as_xyxy),
        limit="With no masks or areas, and no box outside its image, both readings are possible.",
    ),
    Case("xywh-declared-xyxy", FORMAT, records=objects(bbox_mode=BoxMode.XYXY_ABS)),
    Case("centre-based", FORMAT, train=every(bbox=e.as_centred)),
    Case("centre-based-without-masks", FORMAT, **_bare(e.as_centred)),
    Case("centre-based-with-little-overflow", FORMAT, **PADDED, **_bare(e.as_centred)),
    Case("swapped-axes", FORMAT, train=every(bbox=box(lambda x, y, w, h: [y, x, h, w]))),
    Case("normalized-boxes", "bbox-normalized", records=e.normalize),
    Case("nan-box", "box-not-finite", train=first(bbox=[NAN, 5, 20, 20])),
    Case("null-in-box", "box-not-finite", train=first(bbox=[None, 5, 20, 20])),
    Case("zero-width-box", "box-degenerate", train=first(bbox=box(lambda x, y, w, h: [x, y, 0, h]))),
    Case("negative-size-box", "box-degenerate", train=first(bbox=box(lambda x, y, w, h: [x + w, y + h, -w, -h]))),
    Case("box-outside-image", "box-outside-image", train=first(bbox=[400, 400, 20, 20])),
    Case("box-far-from-mask", "box-mask-disagree", train=first(bbox=[70, 60, 8, 8])),
    Case("box-twice", "box-duplicate", train=_repeat_an_object),
    Case("five-number-box", "field-invalid", "bbox", train=first(bbox=[5, 5, 20, 20, 0.9])),
    Case("empty-box", "field-invalid", "bbox", train=first(bbox=[])),
    Case(
        "boxes-as-text",
        "field-invalid",
        "bbox",
        train=every(bbox=lambda each: [str(number) for number in each["bbox"]]),
    ),
]
