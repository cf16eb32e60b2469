"""Configs that contradict themselves or the data."""

from typing import Any

from benchmarks.faults.case import STEPS, Case

_SIZES = "MODEL.ANCHOR_GENERATOR.SIZES"
_RESNET_50 = {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone"}


def _forget_the_comma(cfg: Any) -> None:
    cfg.DATASETS.TEST = "test"


def _misspell_max_iter(cfg: Any) -> None:
    cfg.SOLVER.MAX_ITER = 2  # the base config's
    cfg.SOLVER.MAX_ITERS = STEPS


CASES = [
    Case("training-set-misspelt", "dataset-not-registered", "trian", config={"DATASETS.TRAIN": ("trian",)}),
    Case("test-set-misspelt", "dataset-not-registered", "tset", config={"DATASETS.TEST": ("tset",)}),
    Case("test-set-without-comma", "dataset-not-registered", r"DATASETS\.TEST", configure=_forget_the_comma),
    Case("key-misspelt", "config-key-unknown", "MAX_ITERS", configure=_misspell_max_iter),
    Case("batch-not-divisible", "config-inconsistent", "batch size", config={"SOLVER.IMS_PER_BATCH": 3}),
    Case(
        "milestone-at-the-end",
        "config-inconsistent",
        "(?i)milestone",
        config={"SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR", "SOLVER.STEPS": (8, STEPS)},
    ),
    Case(
        "cascade-with-a-box-per-class",
        "config-inconsistent",
        "class-agnostic",
        config={"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"},
    ),
    Case(
        "half-a-rotated-model",
        "config-inconsistent",
        "(?i)rotated",
        config={"MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator"},
    ),
    Case("anchor-sizes-for-two-levels", "anchors-invalid", "sizes", config={_SIZES: [[8], [16]]}),
    Case("anchor-size-zero", "anchors-invalid", "(?i)anchor", config={_SIZES: [[0], [20], [32], [48]]}),
    Case("anchors-far-too-large", "anchors-miss-objects", config={_SIZES: [[128], [256], [384], [512]]}),
    Case("zoo-rate-with-two-images", "learning-rate-suspect", config={"SOLVER.BASE_LR": 0.02}),
    Case(
        "frozen-norm-without-weights",
        "weights-not-loaded",
        "WEIGHTS",
        config={**_RESNET_50, "MODEL.RESNETS.NORM": "FrozenBN", "MODEL.PIXEL_STD": [1.0, 1.0, 1.0]},
    ),
]
