_BASE_: base_r50_fpn.yaml
SOLVER:
  BASE_LR: 0.01
MODEL:
  META_ARCHITECTURE: RetinaNet
  RETINANET:
    NUM_CLASSES: 80  # set this to the number of your classes; RetinaNet does not read ROI_HEADS
    SMOOTH_L1_LOSS_BETA: 0.0
  ANCHOR_GENERATOR:
    # Three sizes an octave, for the levels p3 to p7.
    SIZES:
      - [32.0, 40.3175, 50.7968]
      - [64.0, 80.6349, 101.5937]
      - [128.0, 161.2699, 203.1873]
      - [256.0, 322.5398, 406.3747]
      - [512.0, 645.0796, 812.7493]
  BACKBONE:
    NAME: build_retinanet_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: &stages [res3, res4, res5]
  FPN:
    IN_FEATURES: *stages
