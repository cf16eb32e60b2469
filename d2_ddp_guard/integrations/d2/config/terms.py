"""What detectron2's users call things, by the kind of config that they have."""

from dataclasses import replace
from typing import Any

import torch

from d2_ddp_guard.core import YACS, Terms
from d2_ddp_guard.integrations.d2.config.access import is_lazy

_MAPPER = "dataloader.train.mapper"
LAZY = Terms(
    settings_in="lazy",
    learning_rate="optimizer.lr",
    output_dir="an output folder",
    weights="train.init_checkpoint",
    norm="the norm of its stem and stages",
    anchor_ratios="aspect_ratios",
    keypoint_count="model.roi_heads.keypoint_head.num_keypoints",
    semantic_classes="model.sem_seg_head.num_classes",
    mask_format=f"{_MAPPER}.instance_mask_format",
    train_size=f"the size in {_MAPPER}.augmentations",
    batch_size="dataloader.train.total_batch_size",
    test_sets="dataloader.test.dataset.names",
    oks_sigmas="dataloader.evaluator.kpt_oks_sigmas",
    masks_are_on="the model has a mask head",
    keypoints_off=f"model.roi_heads.keypoint_in_features=null and {_MAPPER}.use_keypoint=False",
    nothing_frozen="the ResNet's freeze_at to 0",
    load_weights="the checkpointer's resume_or_load()",
    after_oks_sigmas="",
    register_coco=f"{YACS.register_coco}, and give that NAME as dataloader.train.dataset.names or "
    "dataloader.test.dataset.names",
)
"""Without the keys that depend on the model, which `terms_of` adds."""


def terms_of(cfg: Any, model: torch.nn.Module | None = None) -> Terms:
    """With no config, the model was built from arguments, and those have the names that a LazyConfig has."""
    if cfg is not None and not is_lazy(cfg):
        return YACS
    # Stock modules keep each part under the name of its argument, so its path is its key.
    paths = [] if model is None else [f"model.{name}" for name, _ in model.named_modules()]
    anchors = next((path for path in paths if path.endswith("anchor_generator")), "anchor_generator")
    mask_switch = "mask_head" if "model.roi_heads.res5" in paths else "mask_in_features"
    rcnn_cap = "the test_topk_per_image of model.roi_heads' box predictor"
    return replace(
        LAZY,
        settings_in="keywords" if cfg is None else "lazy",
        anchor_sizes=f"{anchors}.sizes",
        masks_off=f"model.roi_heads.{mask_switch}=null and {_MAPPER}.use_instance_mask=False",
        most_detections=rcnn_cap if "model.roi_heads" in paths else "model.max_detections_per_image",
    )
