"""detectron2's own configs get no finding."""

from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import CfgNode, get_cfg, instantiate
from detectron2.modeling import build_model

from d2_ddp_guard import check_dataset
from d2_ddp_guard.core import YACS
from d2_ddp_guard.data.rules.inference import check_thresholds
from d2_ddp_guard.integrations.d2.config import LAZY, checks, needs
from d2_ddp_guard.integrations.d2.preflight import schedule
from tests.d2.helpers import register_file

pytestmark = pytest.mark.usefixtures("empty_catalog")


def test_the_tutorial_is_quiet(shapes):
    register_file(shapes, "train")
    cfg = get_cfg()
    cfg.merge_from_file(model_zoo.get_config_file("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"))
    cfg.merge_from_list(["DATASETS.TRAIN", ("train",), "DATASETS.TEST", (), "MODEL.ROI_HEADS.NUM_CLASSES", 3])
    cfg.merge_from_list(
        ["SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 0.00025, "SOLVER.MAX_ITER", 300, "SOLVER.STEPS", []]
    )
    cfg.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 128, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7])
    assert check_dataset(None, cfg=cfg).findings == []


@pytest.mark.slow
def test_no_config_of_the_model_zoo_is_accused():
    zoo, accused, seen = Path(model_zoo.__file__).with_name("configs"), {}, 0
    for path in [*zoo.glob("*/*.yaml"), *zoo.glob("[A-Zn]*/*.py")]:
        if path.stem.startswith(("mmdet", "torchvision")):
            continue
        cfg = model_zoo.get_config(str(path.relative_to(zoo)))
        if isinstance(cfg, CfgNode):
            cfg.MODEL.DEVICE, cfg.MODEL.RESNETS.DEPTH = "meta", 50
            scheduled = checks.stock_scheduler(cfg), cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, YACS
        else:
            scheduled = instantiate(cfg.lr_multiplier), cfg.optimizer.lr, cfg.train.max_iter, LAZY
            if "fcos" in path.stem:  # v0.6 cannot build its head with GroupNorm
                cfg.model.head.norm = ""
        with torch.device("meta"):
            model = build_model(cfg) if isinstance(cfg, CfgNode) else instantiate(cfg.model)
        requirements = needs.requirements_of_model(model, None, cfg)
        found = [
            *checks.check_config(cfg),
            *checks.check_configured_rate(cfg),
            *schedule.check_scheduler(*scheduled),
            *check_thresholds(requirements.inference),
        ]
        found += [cap for cap in requirements.inference.caps if cap.value < 1000] + [requirements.test_filter]
        accused[str(path)], seen = list(filter(None, found)), seen + bool(requirements.inference.outputs)
    assert {name: found for name, found in accused.items() if found} == {} and seen == len(accused) > 80
