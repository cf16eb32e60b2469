"""The rules name yacs keys. For a model that was not built from one, this puts in the keys of a LazyConfig."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from d2_ddp_guard.core.finding import Finding

_MAPPER = "dataloader.train.mapper"
_ANY_MODEL = {
    "MODEL.WEIGHTS": "train.init_checkpoint",
    "MODEL.BACKBONE.FREEZE_AT 0": "the ResNet's freeze_at to 0",
    "MODEL.RESNETS.NORM": "the norm of its stem and stages",
    "MODEL.MASK_ON is True": "the model has a mask head",
    "MODEL.KEYPOINT_ON False": f"model.roi_heads.keypoint_in_features=null and {_MAPPER}.use_keypoint=False",
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": "model.roi_heads.keypoint_head.num_keypoints",
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": "model.sem_seg_head.num_classes",
    "ASPECT_RATIOS": "aspect_ratios",
    "INPUT.MASK_FORMAT": f"{_MAPPER}.instance_mask_format",
    "INPUT.MIN_SIZE_TRAIN": f"the size in {_MAPPER}.augmentations",
    "SOLVER.IMS_PER_BATCH": "dataloader.train.total_batch_size",
    "SOLVER.BASE_LR": "optimizer.lr",
    "DATASETS.TEST": "dataloader.test.dataset.names",
    "TEST.KEYPOINT_OKS_SIGMAS": "dataloader.evaluator.kpt_oks_sigmas",
    ", and pass them to COCOEvaluator as kpt_oks_sigmas": "",
    'GUARD.IGNORE ("unused-parameters",)': "guard.ignore=[unused-parameters]",
    "GUARD.DDP.FIND_UNUSED": "guard.ddp.find_unused",
    "FIND_UNUSED auto": "guard.ddp.find_unused=auto",
    "OUTPUT_DIR": "output_dir",
}


def lazy_keys_for(model: torch.nn.Module) -> dict[str, str]:
    """Stock modules keep each part under the name of its argument, so its path is its key."""
    paths = [f"model.{name}" for name, _ in model.named_modules()]
    anchors = next((path for path in paths if path.endswith("anchor_generator")), "anchor_generator")
    mask_switch = "mask_head" if "model.roi_heads.res5" in paths else "mask_in_features"
    is_rcnn = "model.roi_heads" in paths
    return _ANY_MODEL | {
        "MODEL.ANCHOR_GENERATOR.SIZES": f"{anchors}.sizes",
        "MODEL.MASK_ON False": f"model.roi_heads.{mask_switch}=null and {_MAPPER}.use_instance_mask=False",
        "TEST.DETECTIONS_PER_IMAGE": (
            "the test_topk_per_image of model.roi_heads' box predictor" if is_rcnn else "model.max_detections_per_image"
        ),
    }


def reworded(words: Mapping[str, str], finding: Finding) -> Finding:
    # Not inside a longer key, a path or a dataset's quoted name.
    edges = [(r"(?<![\w./\"])" if each[0].isalpha() else "") + re.escape(each) + r"(?![\w/\"])" for each in words]
    pattern = re.compile("|".join(sorted(edges, key=len, reverse=True)))

    def reword(text: str) -> str:
        return pattern.sub(lambda found: words[found[0]], text)

    return replace(
        finding,
        message=reword(finding.message),
        fix=reword(finding.fix),
        evidence=[reword(line) for line in finding.evidence],
        examples=[{**each, "key": reword(str(each["key"]))} if "key" in each else each for each in finding.examples],
    )
