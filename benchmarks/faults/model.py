"""A Mask R-CNN from detectron2's own parts, small enough for hundreds of runs."""

from typing import Any

from detectron2.modeling import BACKBONE_REGISTRY, FPN, ResNet
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem

from benchmarks.faults.case import MID_RUN, STEPS

CONFIG = {
    "MODEL.BACKBONE.NAME": "build_shallow_fpn_backbone",
    "MODEL.ANCHOR_GENERATOR.SIZES": [[12], [20], [32], [48]],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 20,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 20,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 5,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": 4,
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "TEST.DETECTIONS_PER_IMAGE": 10,
    "DATASETS.TEST": ("test",),
    # Grouping holds images back, and a fault must reach the model.
    "DATALOADER.ASPECT_RATIO_GROUPING": False,
    "SOLVER.MAX_ITER": STEPS,
    "SOLVER.CHECKPOINT_PERIOD": MID_RUN + 1,
}


@BACKBONE_REGISTRY.register()
def build_shallow_fpn_backbone(cfg: Any, input_shape: Any) -> FPN:
    """One block to a stage."""
    norm, levels = cfg.MODEL.RESNETS.NORM, cfg.MODEL.RESNETS.OUT_FEATURES
    shapes = [(8, 8, 1), (8, 16, 2), (16, 24, 2), (24, 32, 2)]
    stages = [[BasicBlock(inputs, outputs, stride=stride, norm=norm)] for inputs, outputs, stride in shapes]
    resnet = ResNet(BasicStem(input_shape.channels, 8, norm), stages, None, levels, cfg.MODEL.BACKBONE.FREEZE_AT)
    return FPN(resnet, levels, 16)
