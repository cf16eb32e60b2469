_BASE_: base_r50_fpn.yaml
SOLVER:
  BASE_LR: 0.02
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  ROI_HEADS:
    NAME: StandardROIHeads
    NUM_CLASSES: 80  # set this to the number of your classes
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    POOLER_RESOLUTION: 7
    NUM_FC: 2
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TRAIN: 1000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 1000
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: &stages [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: *stages
