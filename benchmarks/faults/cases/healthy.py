"""Runs with nothing wrong, many of which look as if there were."""

import time
from pathlib import Path
from typing import Any

import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BoxMode
from detectron2.utils import comm
from PIL import Image

from benchmarks.faults.case import Case
from benchmarks.faults.cases import edits as e
from benchmarks.faults.cases.boxes import PADDED
from benchmarks.faults.cases.edits import BITMASKS, BOXES_ONLY, box, every, objects, together
from benchmarks.faults.cases.evaluation import own_test_loader
from testing import detectors as d2

_C4 = {
    "MODEL.BACKBONE.NAME": "build_resnet_backbone",
    "MODEL.ANCHOR_GENERATOR.SIZES": [[20, 32, 48]],
    "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4,
    **{f"MODEL.{key}": ["res4"] for key in ("RESNETS.OUT_FEATURES", "RPN.IN_FEATURES", "ROI_HEADS.IN_FEATURES")},
}
_from_xyxy = box(lambda x0, y0, x1, y1: [x0, y0, x1 - x0, y1 - y0])
_from_centred = box(lambda x, y, w, h: [x - w / 2, y - h / 2, w, h])
_ids_from_0 = together(
    e.renumber(0, 5, 17),
    every("images", id=lambda each: each["id"] - 1),
    every(image_id=lambda each: each["image_id"] - 1),
)
_text_ids = together(
    every("images", id=lambda each: f"i{each['id']}"), every(image_id=lambda each: f"i{each['image_id']}")
)
_rectangle = box(lambda x, y, w, h: [[x, y, x + w, y, x + w, y + h, x, y + h]])


def _add_an_unused_category(coco: dict[str, Any]) -> None:
    coco["categories"].append({"id": 9, "name": "star"})


def _add_a_crowd(coco: dict[str, Any]) -> None:
    image = coco["images"][0]
    mask = e.encoded([[0, 0, 9, 0, 9, 9, 0, 9]], image["height"], image["width"])
    crowd = {"id": 1000, "image_id": image["id"], "category_id": 1, "iscrowd": 1, "bbox": [0, 0, 9, 9], "area": 81}
    coco["annotations"].append({**crowd, "segmentation": mask})


def _empty_some_images(coco: dict[str, Any]) -> None:
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] > 4]


def _blank_those_images(data: Any) -> None:
    for number in range(1, 5):
        path = data / "train" / "images" / f"{number}.png"
        Image.new("RGB", Image.open(path).size).save(path)


def _add_an_ignored_region(dataset: list[dict[str, Any]]) -> None:
    dataset[0]["annotations"].append({"bbox": [60, 55, 12, 12], "bbox_mode": BoxMode.XYWH_ABS, "category_id": -1})


def _register_a_second_set(cfg: Any) -> None:
    d2.register(d2.shapes_records(Path("data", "test", "annotations.json")), "more")
    cfg.DATASETS.TRAIN = ("train", "more")


def _keep_own_shard(dataset: list[dict[str, Any]]) -> None:
    dataset[:] = dataset[comm.get_rank() :: comm.get_world_size()]


def _name_six_classes(_: Any) -> None:
    del MetadataCatalog.get("train").thing_classes
    MetadataCatalog.get("train").thing_classes = [f"{size} {name}" for size in ("small", "large") for name in d2.NAMES]


def _fine_tune_from_80_classes(trainer: Any) -> None:
    cfg = trainer.cfg.clone()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 80
    path = f"pretrained{comm.get_rank()}.pth"
    torch.manual_seed(0)
    torch.save({"model": trainer.build_model(cfg).state_dict()}, path)
    trainer.checkpointer.load(path, checkpointables=[])


class _SlowEvaluator(COCOEvaluator):
    def evaluate(self) -> Any:
        results = super().evaluate()
        time.sleep(e.SHORT_WATCHDOG["abort_after"] + 1 if comm.is_main_process() else 0)
        return results


CASES = [
    Case("mask-rcnn"),
    Case("grouping-and-workers", config={**e.WORKERS, "DATALOADER.ASPECT_RATIO_GROUPING": True}),
    Case("c4", config=_C4),
    *(Case(family, config=d2.FAMILIES[family]) for family in ("cascade", "retinanet", "fcos", "rpn")),
    Case("panoptic", **e.label_images()),
    Case("keypoints", train=e.with_keypoints, test=e.with_keypoints, configure=e.name_keypoints, config=e.KEYPOINTS),
    Case("bitmasks", train=e.to_rle, config=BITMASKS),
    Case("random-crops", config={"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.7, 0.7]}),
    Case(
        "no-info-and-ids-from-0-with-gaps", train=together(_ids_from_0, lambda coco: coco.pop("info")), test=_ids_from_0
    ),
    Case("text-ids", train=_text_ids, test=_text_ids),
    Case("unused-category", train=_add_an_unused_category, test=_add_an_unused_category, config={e.CLASS_COUNT: 4}),
    Case(
        "images-without-objects",
        train=_empty_some_images,
        files=_blank_those_images,
        config={"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False},
    ),
    Case(
        "empty-and-null-masks-for-boxes",
        train=together(every(segmentation=[]), every(step=2, segmentation=None)),
        config=BOXES_ONLY,
    ),
    Case(
        "float-iscrowd-ignore-0-parts-and-a-crowd",
        train=together(every(iscrowd=0.0, ignore=0, segmentation=lambda each: each["segmentation"] * 2), _add_a_crowd),
    ),
    Case("class-minus-1", records=_add_an_ignored_region, config=e.RETINANET),
    Case("xyxy-declared-by-an-integer", records=objects(bbox=e.as_xyxy, bbox_mode=0), test_records=e.unchanged),
    Case("records-repeated", records=lambda dataset: dataset.extend(dataset[:8] * 2)),
    Case("ids-repeated-across-datasets", configure=_register_a_second_set),
    Case("a-shard-for-each-rank", records=_keep_own_shard),
    Case("head-skipped-when-fine-tuning", built=_fine_tune_from_80_classes),
    Case("own-test-loader", methods={"build_test_loader": own_test_loader}),
    Case(
        "slow-scoring", methods={"build_evaluator": lambda cls, cfg, name: _SlowEvaluator(name)}, guard=e.SHORT_WATCHDOG
    ),
    Case("mapper-converts-xyxy", train=every(bbox=e.as_xyxy), before=objects(bbox=_from_xyxy)),
    Case(
        "mapper-converts-centre-based",
        **PADDED,
        records=objects(bbox=e.as_centred, segmentation=...),
        before=objects(bbox=_from_centred),
        config=BOXES_ONLY,
    ),
    Case("mapper-scales-fractions", records=e.normalize, before=lambda record: e.scale_boxes(record, 1)),
    Case("mapper-adds-bbox-mode", records=objects(bbox_mode=...), before=objects(bbox_mode=BoxMode.XYWH_ABS)),
    Case(
        "mapper-merges-classes",
        records=objects(step=2, category_id=lambda each: each["category_id"] + 3),
        configure=_name_six_classes,
        before=objects(category_id=lambda each: each["category_id"] % 3),
    ),
    Case("mapper-makes-masks", train=e.without_masks, before=objects(segmentation=_rectangle)),
    Case(
        "mapper-makes-boxes-from-masks",
        records=objects(bbox=[0, 0, 0, 0]),
        before=objects(bbox=lambda each: e.extent_of(each["segmentation"][0])),
    ),
    Case(
        "mapper-finds-the-image-folder",
        records=lambda dataset: every("images", file_name=lambda each: Path(each["file_name"]).name)(
            {"images": dataset}
        ),
        before=lambda record: record.update(file_name=f"data/train/images/{record['file_name']}"),
    ),
]
