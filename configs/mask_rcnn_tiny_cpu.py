"""A Mask R-CNN that learns a small dataset from scratch, on a CPU, in about a minute. A LazyConfig."""

import torch
from detectron2 import data, modeling
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import roi_heads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import CosineParamScheduler

_STAGES, _LEVELS, _STRIDES = ["res2", "res3", "res4", "res5"], ["p2", "p3", "p4", "p5"], [4, 8, 16, 32]
_WIDTH = 32


def _stage(in_channels, out_channels, stride):
    return [L(BasicBlock)(in_channels=in_channels, out_channels=out_channels, stride=stride, norm="BN")]


def _pooler(size):
    scales = [1 / stride for stride in _STRIDES]
    return L(ROIPooler)(output_size=size, scales=scales, sampling_ratio=0, pooler_type="ROIAlignV2")


def _resize():
    return L(T.ResizeShortestEdge)(short_edge_length=144, max_size=192)


model = L(modeling.GeneralizedRCNN)(
    backbone=L(modeling.FPN)(
        bottom_up=L(modeling.ResNet)(
            stem=L(BasicStem)(in_channels=3, out_channels=16, norm="BN"),
            stages=[_stage(16, 32, 1), _stage(32, 48, 2), _stage(48, 64, 2), _stage(64, 96, 2)],
            out_features=_STAGES,
        ),
        in_features=_STAGES,
        out_channels=_WIDTH,
    ),
    proposal_generator=L(RPN)(
        in_features=_LEVELS,
        head=L(StandardRPNHead)(in_channels=_WIDTH, num_anchors=3),
        anchor_generator=L(DefaultAnchorGenerator)(
            sizes=[[12], [24], [48], [96]], aspect_ratios=[0.5, 1.0, 2.0], strides=_STRIDES, offset=0.0
        ),
        anchor_matcher=L(Matcher)(thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=L(Box2BoxTransform)(weights=[1.0, 1.0, 1.0, 1.0]),
        batch_size_per_image=64,
        positive_fraction=0.5,
        pre_nms_topk=[200, 200],
        post_nms_topk=[100, 100],
    ),
    roi_heads=L(roi_heads.StandardROIHeads)(
        num_classes=3,
        batch_size_per_image=48,
        positive_fraction=0.25,
        proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
        box_in_features=_LEVELS,
        box_pooler=_pooler(5),
        box_head=L(roi_heads.FastRCNNConvFCHead)(
            input_shape=ShapeSpec(channels=_WIDTH, height=5, width=5), conv_dims=[], fc_dims=[128, 128]
        ),
        box_predictor=L(roi_heads.FastRCNNOutputLayers)(
            input_shape=ShapeSpec(channels=128),
            box2box_transform=L(Box2BoxTransform)(weights=[10.0, 10.0, 5.0, 5.0]),
            num_classes="${..num_classes}",
            test_score_thresh=0.05,
        ),
        mask_in_features=_LEVELS,
        mask_pooler=_pooler(7),
        mask_head=L(roi_heads.MaskRCNNConvUpsampleHead)(
            input_shape=ShapeSpec(channels=_WIDTH, height=7, width=7),
            conv_dims=[_WIDTH, _WIDTH],
            num_classes="${..num_classes}",
        ),
    ),
    pixel_mean=[104.0, 116.0, 124.0],
    pixel_std=[57.0, 57.0, 57.0],
    input_format="BGR",
)

dataloader = {
    "train": L(data.build_detection_train_loader)(
        dataset=L(data.get_detection_dataset_dicts)(names="shapes"),
        mapper=L(data.DatasetMapper)(
            is_train=True, augmentations=[_resize(), L(T.RandomFlip)()], image_format="BGR", use_instance_mask=True
        ),
        total_batch_size=4,  # BatchNorm wants at least two images on a rank
        num_workers=0,
    ),
    "test": L(data.build_detection_test_loader)(
        # The training set, until you name another.
        dataset=L(data.get_detection_dataset_dicts)(names="${dataloader.train.dataset.names}", filter_empty=False),
        mapper=L(data.DatasetMapper)(is_train=False, augmentations=[_resize()], image_format="BGR"),
        num_workers=0,
    ),
    "evaluator": L(COCOEvaluator)(dataset_name="${..test.dataset.names}", output_dir="${train.output_dir}/inference"),
}

optimizer = L(torch.optim.AdamW)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0), lr=0.002, weight_decay=0.05
)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1.0, end_value=0.0), warmup_factor=0.01, warmup_length=0.05
)
train = {
    "output_dir": "output/tiny_lazy",
    "init_checkpoint": "",
    "device": "cpu",
    "max_iter": 400,
    "eval_period": 0,
    "log_period": 20,
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
    "checkpointer": {"period": 5000},
}
