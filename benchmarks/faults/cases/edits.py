"""The parts that several cases are made of."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.utils import comm
from PIL import Image
from pycocotools import mask as rle

from benchmarks.faults import pixels
from benchmarks.faults.case import MID_RUN, Edit
from testing import detectors as d2
from testing import records

NAN = float("nan")
BOXES_ONLY = {"MODEL.MASK_ON": False}
BITMASKS = {"INPUT.MASK_FORMAT": "bitmask"}
WORKERS = {"DATALOADER.NUM_WORKERS": 1}
CLASS_COUNT = "MODEL.ROI_HEADS.NUM_CLASSES"
SHORT_WATCHDOG = {"report_after": 1.5, "abort_after": 3.0}
RETINANET = d2.FAMILIES["retinanet"]
PANOPTIC = {**d2.FAMILIES["panoptic"], "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 4}
POINTS = ["left", "middle", "right"]
KEYPOINTS = {
    **BOXES_ONLY,
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": len(POINTS),
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION": 4,
    "TEST.KEYPOINT_OKS_SIGMAS": [0.1] * len(POINTS),
}

every, first = records.every, records.first


def together(*edits: Edit) -> Edit:
    return lambda target: [edit(target) for edit in edits]


def objects(step: int = 1, **fields: Any) -> Edit:
    """`every`, for a list of records or for one record."""
    return lambda target: every(step=step, **fields)(
        {"annotations": d2.objects_in(target) if isinstance(target, list) else target["annotations"]}
    )


def unchanged(_: Any) -> None:
    """Makes a dataset hand-built, or a mapper custom, and no more."""


def box(convert: Callable[..., list[Any]]) -> Callable[[dict[str, Any]], list[Any]]:
    return lambda annotation: convert(*annotation["bbox"])


as_xyxy = box(lambda x, y, w, h: [x, y, x + w, y + h])
as_centred = box(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h])
without_masks = every(segmentation=...)


def scale_boxes(record: dict[str, Any], power: int) -> None:
    """-1 turns pixels into fractions of the image, and 1 turns them back."""
    scale = np.array([record["width"], record["height"]] * 2, dtype=float) ** power
    for each in record["annotations"]:
        each["bbox"] = (each["bbox"] * scale).tolist()


def normalize(dataset: list[dict[str, Any]]) -> None:
    for record in dataset:
        scale_boxes(record, -1)


def on_large_canvas(data: Path) -> None:
    """The objects keep to the top left of images of twice the size, so that no reading of a box overflows."""
    for path in (data / "train" / "images").iterdir():
        image = Image.open(path)
        image.crop((0, 0, 2 * image.width, 2 * image.height)).save(path)


doubled_sizes = every("images", width=lambda image: 2 * image["width"], height=lambda image: 2 * image["height"])


def encoded(polygons: list[list[float]], height: int, width: int) -> dict[str, Any]:
    mask = rle.merge(rle.frPyObjects(polygons, height, width))
    return {"size": mask["size"], "counts": mask["counts"].decode()}


def to_rle(coco: dict[str, Any], *, transposed: bool = False) -> None:
    sizes = {image["id"]: (image["height"], image["width"]) for image in coco["images"]}
    for each in coco["annotations"]:
        each["segmentation"] = encoded(each["segmentation"], *sizes[each["image_id"]][:: -1 if transposed else 1])


def renumber(*ids: int) -> Edit:
    """Gives the three categories these ids."""
    return together(
        every("categories", id=lambda each: ids[each["id"] - 1]),
        every(category_id=lambda each: ids[each["category_id"] - 1]),
    )


with_keypoints = every(
    keypoints=box(lambda x, y, w, h: [each for share in (0.25, 0.5, 0.75) for each in (x + w * share, y + h / 2, 2)]),
    num_keypoints=len(POINTS),
)


def name_keypoints(_: Any) -> None:
    MetadataCatalog.get("train").set(keypoint_names=POINTS, keypoint_flip_map=[("left", "right")])


def label_images(draw: Callable[[np.ndarray], Image.Image] = Image.fromarray) -> dict[str, Any]:
    """The fields of a panoptic case, whose label images `draw` makes from the true labels."""

    def write(data: Path) -> None:
        for path in list((data / "train" / "images").iterdir()):
            bgr = np.asarray(Image.open(path), dtype=float).transpose(2, 0, 1)[::-1]
            draw(pixels.channel_map(bgr).astype(np.uint8)).save(path.with_suffix(".labels.png"))

    def name(dataset: list[dict[str, Any]]) -> None:
        for record in dataset:
            record["sem_seg_file_name"] = record["file_name"].replace(".png", ".labels.png")

    return {"files": write, "records": name, "config": PANOPTIC}


def on_rank_1(edit: Edit) -> Edit:
    return lambda target: comm.get_rank() == 1 and edit(target)


def at(iteration: int, edit: Edit) -> Edit:
    return lambda trainer: trainer.iter == iteration and edit(trainer)


def mid_run(edit: Edit) -> Edit:
    return on_rank_1(at(MID_RUN, edit))


def one_sample(edit: Edit) -> Callable[[Any, int], Any]:
    """The one that rank 1 trains on mid-run."""
    return lambda sample, calls: calls == MID_RUN + 1 and on_rank_1(edit)(sample)


def extent_of(polygon: list[float]) -> list[float]:
    xs, ys = polygon[::2], polygon[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
