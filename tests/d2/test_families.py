"""No stock model raises an alarm or trains differently, with images that have no objects in its batches."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog, detection_utils
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.structures import BoxMode
from PIL import Image

from testing import detectors as d2

EMPTY_IMAGES = (2, 3, 5, 8, 11)
POINTS = ["left", "middle", "right"]
BOXES = {"MODEL.MASK_ON": False}
SEMANTIC = {"MODEL.SEM_SEG_HEAD.CONVS_DIM": 32, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 2}
CROP = {"INPUT.CROP.ENABLED": True, "INPUT.CROP.SIZE": [0.5, 0.5]}
NO_FPN = {"MODEL.BACKBONE.NAME": "build_resnet_backbone", "MODEL.ANCHOR_GENERATOR.SIZES": [[12, 24, 48]]}


def one_level(name):
    keys = ("MODEL.RESNETS.OUT_FEATURES", "MODEL.RPN.IN_FEATURES", "MODEL.ROI_HEADS.IN_FEATURES")
    return NO_FPN | {key: [name] for key in keys}


FAMILIES = d2.FAMILIES | {
    "c4": one_level("res4") | {"MODEL.ROI_HEADS.NAME": "Res5ROIHeads", "MODEL.ROI_MASK_HEAD.NUM_CONV": 0},
    "dc5": one_level("res5") | {"MODEL.RESNETS.RES5_DILATION": 2},
    "keypoints": BOXES
    | {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": len(POINTS),
        "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (16,),
        "MODEL.ROI_KEYPOINT_HEAD.POOLER_RESOLUTION": 4,
        "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE": 0,
        "TEST.KEYPOINT_OKS_SIGMAS": [0.1] * len(POINTS),
    },
    "panoptic": d2.FAMILIES["panoptic"] | SEMANTIC,
    "semantic": BOXES | SEMANTIC | {"MODEL.META_ARCHITECTURE": "SemanticSegmentor"},
    "rotated": BOXES
    | {
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.ANCHOR_GENERATOR.ANGLES": [[-30, 30]],
        "MODEL.ROI_HEADS.NAME": "RROIHeads",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10.0, 10.0, 5.0, 5.0, 1.0),
    },
    "fast_rcnn": BOXES
    | {
        "MODEL.LOAD_PROPOSALS": True,
        "MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals",
        "DATASETS.PROPOSAL_FILES_TRAIN": ("proposals.pkl",),
        "DATASETS.PROPOSAL_FILES_TEST": ("proposals.pkl",),
    },
    "bitmask": {"INPUT.MASK_FORMAT": "bitmask"},
    "crop": BOXES | CROP,
    "crop_masks": CROP,
    "repeat_factor": {"DATALOADER.SAMPLER_TRAIN": "RepeatFactorTrainingSampler", "DATALOADER.REPEAT_THRESHOLD": 0.9},
}
SLOW = ("rcnn", "c4", "dc5", "semantic", "rotated", "fast_rcnn", "bitmask", "crop", "crop_masks", "repeat_factor")
NOT_SCORED_AS_COCO = ("semantic", "rotated")
# Stock crashes on an image with no objects here. In FCOS it does so until that has `_match_anchors`.
NEED_OBJECTS = ("crop_masks", *(() if hasattr(FCOS, "_match_anchors") else ("fcos",)))


@pytest.fixture(scope="module")
def annotations(shapes, tmp_path_factory):
    """The shapes with keypoints, some not labelled, and with some images emptied. Label images lie beside it."""
    coco, folder = json.loads(shapes.read_text()), tmp_path_factory.mktemp("families")
    coco["annotations"] = [each for each in coco["annotations"] if each["image_id"] not in EMPTY_IMAGES]
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        points = [[x + width * share, y + height / 2, 2] for share in (0.25, 0.5, 0.75)]
        labelled = each["id"] % 4
        each.update(keypoints=np.ravel(points[:labelled] + [[0, 0, 0]] * (3 - labelled)).tolist())
        each.update(num_keypoints=labelled)
    for image in coco["images"]:
        labels = np.zeros((image["height"], image["width"]), np.uint8)
        labels[40:], labels[:8] = 1, 255
        Image.fromarray(labels).save(folder / image["file_name"])
    (folder / "images").symlink_to(shapes.parent / "images")
    (folder / "annotations.json").write_text(json.dumps(coco))
    return folder / "annotations.json"


def register(annotations, family, rank):
    if family not in ("semantic", "panoptic", "rotated"):
        about = {"keypoint_names": POINTS, "keypoint_flip_map": [("left", "right")]}
        register_coco_instances("train", about, str(annotations), str(annotations.parent / "images"))
    else:
        records = d2.shapes_records(annotations)
        for number, each in enumerate(d2.objects_in(records) if family == "rotated" else ()):
            x, y, width, height = each["bbox"]
            box = [x + width / 2, y + height / 2, width, height, 47.0 * number % 360 - 180]
            each.update(bbox=box, bbox_mode=BoxMode.XYWHA_ABS, segmentation=[])
        for record in records if family != "rotated" else ():
            record["sem_seg_file_name"] = str(annotations.parent / Path(record["file_name"]).name)
            if family == "semantic":
                del record["annotations"]
        d2.register(records, names=None if family == "semantic" else d2.NAMES)
        MetadataCatalog.get("train").set(stuff_classes=["sky", "ground"], ignore_label=255)
    if family == "fast_rcnn" and rank == 0:
        boxes = np.array([[0, 0, 60, 60], [50, 60, 120, 125], [30, 30, 30, 30]], np.float32)
        stored = {"ids": list(range(1, 13)), "boxes": [boxes] * 12, "objectness_logits": [np.arange(3.0)] * 12}
        Path("proposals.pkl").write_bytes(pickle.dumps(stored))
    d2.comm.synchronize()


class RotatedMapper:
    """detectron2 has the parts of one, and leaves joining them to the user."""

    def __init__(self, cfg):
        self.resize = detection_utils.build_augmentation(cfg, True)[0]

    def __call__(self, record):
        record = copy.deepcopy(record)
        image = detection_utils.read_image(record["file_name"], "BGR")
        transform = self.resize.get_transform(image)
        image, objects = transform.apply_image(image), record.pop("annotations")
        for each in objects:
            each["bbox"] = transform.apply_rotated_box(np.array([each["bbox"]]))[0]
        instances = detection_utils.annotations_to_instances_rotated(objects, image.shape[:2])
        return {**record, "image": torch.as_tensor(image.transpose(2, 0, 1).copy()), "instances": instances}


def train(rank, annotations, way, family, scored):
    """The weights, and how many of the images that reached the model had no objects."""
    register(annotations, family, rank)
    overrides = {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": family in NEED_OBJECTS, **FAMILIES[family]}
    if scored:
        overrides |= {"SOLVER.MAX_ITER": 6, "SOLVER.IMS_PER_BATCH": 4, "DATALOADER.NUM_WORKERS": 1}
        overrides |= {"DATASETS.TEST": () if family in NOT_SCORED_AS_COCO else ("train",)}
    trainer = d2.build(way, overrides, mapper=RotatedMapper if family == "rotated" else None)
    type(trainer).build_evaluator = staticmethod(
        lambda cfg, name: COCOEvaluator(name, output_dir="out", kpt_oks_sigmas=cfg.TEST.KEYPOINT_OKS_SIGMAS)
    )
    seen = []
    trainer.model.register_forward_pre_hook(lambda model, inputs: seen.extend(inputs[0] if model.training else ()))
    return d2.finish(trainer), sum(len(each.get("instances", ())) == 0 for each in seen)


def assert_no_harm(ranks, annotations, family, ways, *, size, scored):
    stock = ranks(train, annotations, "stock", family, scored, size=size).results
    assert family in NEED_OBJECTS or all(empty_images for _, empty_images in stock)
    for way in ways:
        job = ranks(train, annotations, way, family, scored, size=size)
        for rank in range(size):
            d2.assert_identical(job.results[rank][0], stock[rank][0])
            assert job.rules(rank) == [], job.outputs


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in FAMILIES]
)
def test_under_the_hook(ranks, annotations, family):
    assert_no_harm(ranks, annotations, family, ["hook"], size=1, scored=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_on_two_ranks_with_workers_and_an_evaluation(ranks, annotations, family):
    assert_no_harm(ranks, annotations, family, ["hook", "trainer"], size=2, scored=True)
