# A Mask R-CNN that learns a small dataset from scratch, on a CPU, in about two minutes.
VERSION: 2
MODEL:
  DEVICE: cpu
  META_ARCHITECTURE: GeneralizedRCNN
  MASK_ON: True
  WEIGHTS: ""
  PIXEL_STD: [57.0, 57.0, 57.0]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
    FREEZE_AT: 0  # there are no pretrained weights to keep
  RESNETS:
    DEPTH: 50  # detectron2 allows narrow channels only in bottleneck blocks
    NORM: BN
    STEM_OUT_CHANNELS: 16
    RES2_OUT_CHANNELS: 32
    WIDTH_PER_GROUP: 8
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
    OUT_CHANNELS: 32
  ANCHOR_GENERATOR:
    SIZES: [[12], [24], [48], [96]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 64
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 100
    PRE_NMS_TOPK_TEST: 200
    POST_NMS_TOPK_TEST: 100
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: 3
    BATCH_SIZE_PER_IMAGE: 48
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    FC_DIM: 128
    POOLER_RESOLUTION: 5
  ROI_MASK_HEAD:
    NAME: MaskRCNNConvUpsampleHead
    NUM_CONV: 1
    CONV_DIM: 32
    POOLER_RESOLUTION: 7
INPUT:
  MIN_SIZE_TRAIN: [144]
  MAX_SIZE_TRAIN: 192
  MIN_SIZE_TEST: 144
  MAX_SIZE_TEST: 192
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 4  # BatchNorm wants at least two images on a rank
  BASE_LR: 0.024
  WARMUP_ITERS: 50
  LR_SCHEDULER_NAME: WarmupCosineLR
  STEPS: []
  MAX_ITER: 600
  CLIP_GRADIENTS:
    ENABLED: True
    CLIP_TYPE: norm
    CLIP_VALUE: 1.0
OUTPUT_DIR: output/tiny
