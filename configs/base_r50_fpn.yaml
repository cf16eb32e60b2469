# What the three R50-FPN configs share: ImageNet weights, the guard on, and COCO's 1x schedule for 16 images a step.
# For your own data, override DATASETS, the class count, and SOLVER (scale BASE_LR with IMS_PER_BATCH).
VERSION: 2
GUARD:
  ENABLED: True
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 90000
  STEPS: [60000, 80000]
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  RESNETS:
    DEPTH: 50
