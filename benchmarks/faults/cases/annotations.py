"""Classes, ids, fields, masks and keypoints of the training set."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.faults.case import Case
from benchmarks.faults.cases import edits as e
from benchmarks.faults.cases.edits import BITMASKS, BOXES_ONLY, CLASS_COUNT, every, first, objects

TOO_SMALL, TOO_LARGE = "num-classes-too-small", "num-classes-too-large"
_COUNT = "NUM_CLASSES|num_classes|category_id|class=|classes"
_MASKS = "gt_masks|segmentation"
_KEYPOINTS: dict[str, Any] = {"train": e.with_keypoints, "test": e.with_keypoints, "configure": e.name_keypoints}


def _add_parent_category(coco: dict[str, Any]) -> None:
    coco["categories"].insert(0, {"id": 0, "name": "shapes"})


def _give_two_images_one_id(coco: dict[str, Any]) -> None:
    first("images", id=2)(coco)
    every(image_id=lambda each: max(each["image_id"], 2))(coco)


def _cut_the_file_short(data: Path) -> None:
    path = data / "train" / "annotations.json"
    path.write_text(path.read_text()[:2000])


def _uncompressed_rle(dataset: list[dict[str, Any]]) -> None:
    size = [dataset[0]["height"], dataset[0]["width"]]
    dataset[0]["annotations"][0]["segmentation"] = {"size": size, "counts": [100, 50, size[0] * size[1] - 150]}


def _short_runs(coco: dict[str, Any]) -> None:
    e.to_rle(coco)
    coco["annotations"][0]["segmentation"]["counts"] = [100, 50, 100]


CASES = [
    Case("class-count-one-short", TOO_SMALL, _COUNT, config={CLASS_COUNT: 2}),
    Case("class-count-two-short", TOO_SMALL, _COUNT, config={CLASS_COUNT: 1}),
    Case("class-count-short-retinanet", TOO_SMALL, _COUNT, config={**e.RETINANET, "MODEL.RETINANET.NUM_CLASSES": 1}),
    Case("class-ids-from-1", TOO_SMALL, _COUNT, records=objects(category_id=lambda each: each["category_id"] + 1)),
    Case("roboflow-parent-category", TOO_SMALL, _COUNT, train=_add_parent_category, test=_add_parent_category),
    Case("class-count-left-at-80", TOO_LARGE, _COUNT, config={CLASS_COUNT: 80}),
    Case(
        "class-count-under-another-head",
        TOO_LARGE,
        _COUNT,
        config={**e.RETINANET, "MODEL.RETINANET.NUM_CLASSES": 80, CLASS_COUNT: 3},
    ),
    Case("no-class", "category-invalid", "category_id", records=objects(step=1000, category_id=...)),
    Case("undeclared-class", "category-invalid", "category_id", train=first(category_id=9)),
    Case("fractional-class", "category-invalid", records=objects(step=5, category_id=1.7)),
    Case(
        "repeated-category-id", "category-invalid", "Category ids", train=e.renumber(1, 2, 2), test=e.renumber(1, 2, 2)
    ),
    Case("splits-number-classes-differently", "classes-differ", test=e.renumber(3, 2, 1)),
    Case("repeated-annotation-id", "id-duplicate", "not unique", train=first(id=2)),
    Case("repeated-image-id", "id-duplicate", "match to images", train=_give_two_images_one_id),
    Case(
        "image-ids-as-text-in-annotations",
        "id-dangling",
        "match to images",
        train=every(step=9, image_id=lambda each: str(each["image_id"])),
    ),
    Case("iscrowd-as-text", "field-invalid", "iscrowd", train=every(step=4, iscrowd="0")),
    Case("no-annotation-id", "field-invalid", "'id'", train=first(id=...)),
    Case("ignore-is-set", "field-invalid", "ignore", train=first(ignore=1)),
    Case("annotation-file-cut-short", "dataset-unreadable", r"annotations\.json", files=_cut_the_file_short),
    Case("two-point-polygon", "polygon-invalid", "valid segmentation", train=first(segmentation=[[1, 1, 9, 9]])),
    Case(
        "flat-polygon-list",
        "polygon-invalid",
        "segmentation|polygon",
        train=every(segmentation=lambda each: each["segmentation"][0]),
    ),
    Case(
        "half-the-objects-lost-to-polygons",
        "objects-dropped",
        "valid segmentation",
        train=every(step=2, segmentation=lambda each: [each["bbox"]]),
        config=BOXES_ONLY,
    ),
    Case("mostly-crowds", "mostly-crowd", train=e.together(every(iscrowd=1), every(step=3, iscrowd=0))),
    Case("only-crowds", "mostly-crowd", "crowd", train=every(iscrowd=1)),
    Case("no-masks", "masks-missing", _MASKS, train=e.without_masks),
    Case("some-masks-missing", "masks-missing", _MASKS, train=every(step=20, segmentation=[])),
    Case("rle-under-polygon-format", "mask-format-mismatch", "mask_format", train=e.to_rle),
    Case("uncompressed-rle-in-records", "mask-format-mismatch", "RLE", records=_uncompressed_rle, config=BITMASKS),
    Case("rle-of-another-size", "mask-size-mismatch", "RLE", train=partial(e.to_rle, transposed=True), config=BITMASKS),
    Case("rle-runs-too-short", "mask-size-mismatch", "RLE", train=_short_runs, config=BITMASKS),
    Case(
        "keypoint-count-left-at-17",
        "keypoints-invalid",
        "(?i)keypoint",
        **_KEYPOINTS,
        config={**e.KEYPOINTS, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 17},
    ),
    Case(
        "keypoint-sigmas-left-at-17",
        "keypoints-invalid",
        "(?i)sigmas",
        **_KEYPOINTS,
        config={**e.KEYPOINTS, "TEST.KEYPOINT_OKS_SIGMAS": []},
    ),
    Case(
        "no-keypoint-names",
        "keypoints-invalid",
        "keypoint_names",
        train=e.with_keypoints,
        test=e.with_keypoints,
        config=e.KEYPOINTS,
    ),
]
