"""The rules name yacs keys. For a model that was not built from one, this puts in the keys of a LazyConfig."""

import torch

from d2_ddp_guard.step.rules.wording import IN_KEYWORDS, Wording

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
    "an OUTPUT_DIR": "an output folder",
    "trainer.resume_or_load()": "the checkpointer's resume_or_load()",
    "pass --coco NAME ANNOTATIONS IMAGES": "pass --coco NAME ANNOTATIONS IMAGES, and give that NAME as "
    "dataloader.train.dataset.names or dataloader.test.dataset.names",
}
_IN_THE_NODE = {
    'GUARD.IGNORE ("unused-parameters",)': "guard.ignore=[unused-parameters]",
    "GUARD.DDP.FIND_UNUSED": "guard.ddp.find_unused",
    "FIND_UNUSED auto": "guard.ddp.find_unused=auto",
    "GUARD.ON_BAD_SAMPLE": "guard.on_bad_sample",
    "GUARD.ON_BAD_STEP": "guard.on_bad_step",
    "GUARD.WATCHDOG.REPORT_AFTER and ABORT_AFTER": "guard.watchdog.report_after and abort_after",
}
_AS_KEYWORDS = {phrase: ours for phrase, ours in IN_KEYWORDS.words.items() if phrase.startswith(("GUARD.", "FIND_"))}


def lazy_wording(model: torch.nn.Module, *, has_config: bool = True) -> Wording:
    """Stock modules keep each part under the name of its argument, so its path is its key."""
    paths = [f"model.{name}" for name, _ in model.named_modules()]
    anchors = next((path for path in paths if path.endswith("anchor_generator")), "anchor_generator")
    mask_switch = "mask_head" if "model.roi_heads.res5" in paths else "mask_in_features"
    is_rcnn = "model.roi_heads" in paths
    this_model = {
        "MODEL.ANCHOR_GENERATOR.SIZES": f"{anchors}.sizes",
        "MODEL.MASK_ON False": f"model.roi_heads.{mask_switch}=null and {_MAPPER}.use_instance_mask=False",
        "TEST.DETECTIONS_PER_IMAGE": (
            "the test_topk_per_image of model.roi_heads' box predictor" if is_rcnn else "model.max_detections_per_image"
        ),
    }
    return Wording(_ANY_MODEL | this_model | (_IN_THE_NODE if has_config else _AS_KEYWORDS))
