"""Configs and assertions that the tests of detectron2's settings share."""

import numpy as np
from detectron2.config import LazyConfig
from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import build_model
from PIL import Image

from d2_ddp_guard.integrations.d2.config import needs
from testing import detectors as d2
from testing.jobs import ROOT

SEMANTIC = {"MODEL.META_ARCHITECTURE": "SemanticSegmentor", "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32}
SHALLOW = {
    "MODEL.RESNETS.OUT_FEATURES": ["res2"],
    "MODEL.FPN.IN_FEATURES": ["res2"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[24]],
}
SHALLOW |= {f"MODEL.{part}.IN_FEATURES": ["p2"] for part in ("RPN", "ROI_HEADS", "SEM_SEG_HEAD", "RETINANET")}


def assert_says(findings, rule, said):
    """`said` is None for a near miss."""
    assert [each.rule for each in findings] == [rule] * (said is not None) and (said or "") in str(findings)


def lazy_config(*overrides):
    return LazyConfig.apply_overrides(LazyConfig.load(str(ROOT / "configs" / "mask_rcnn_tiny_cpu.py")), list(overrides))


def requirements_of(overrides=None, mapper=None):
    cfg = d2.config({**(overrides or {}), **SHALLOW})
    return needs.requirements_of_model(build_model(cfg), mapper, cfg)


def register_file(shapes, name="test"):
    register_coco_instances(name, {}, str(shapes), str(shapes.parent / "images"))


def labelled_records(folder, values, suffix="png"):
    records = []
    for index, pair in enumerate(values):
        image, labels = folder / f"{index}.bmp", folder / f"{index}-labels.{suffix}"
        Image.new("RGB", (16, 8)).save(image)
        Image.fromarray(np.tile(np.repeat(pair, 8), (8, 1)).astype("uint8")).save(labels, quality=100)
        records.append({"file_name": str(image), "sem_seg_file_name": str(labels)})
    return records
