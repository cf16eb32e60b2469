# A small RetinaNet for MMDetection 3, with the guard on. It trains on a CPU, on the data that
#     python datasets/shapes.py output/shapes
# draws.
# ruff: noqa: C408

custom_imports = dict(imports=["d2_ddp_guard.mm"])
custom_hooks = [dict(type="GuardHook")]
model_wrapper_cfg = dict(type="GuardedDDP")

default_scope = "mmdet"
work_dir = "output/mmdet"
randomness = dict(seed=0)
env_cfg = dict(dist_cfg=dict(backend="gloo"))
default_hooks = dict(logger=dict(type="LoggerHook", interval=16), checkpoint=dict(type="CheckpointHook", interval=4))

model = dict(
    type="RetinaNet",
    data_preprocessor=dict(type="DetDataPreprocessor", mean=[64] * 3, std=[64] * 3, pad_size_divisor=16),
    backbone=dict(
        type="ResNet",
        depth=18,
        base_channels=8,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        norm_eval=False,
    ),
    neck=dict(type="FPN", in_channels=[16, 32], out_channels=32, num_outs=2),
    bbox_head=dict(
        type="RetinaHead",
        num_classes=3,
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        anchor_generator=dict(type="AnchorGenerator", scales=[3, 4], ratios=[1.0], strides=[8, 16]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="L1Loss"),
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0),
        sampler=dict(type="PseudoSampler"),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=dict(
        nms_pre=100, min_bbox_size=0, score_thr=0.05, nms=dict(type="nms", iou_threshold=0.5), max_per_img=20
    ),
)

_shapes = dict(
    type="CocoDataset",
    data_root="output/shapes",
    ann_file="annotations.json",
    data_prefix=dict(img="images"),
    metainfo=dict(classes=("disc", "square", "triangle")),
)
_load = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="Resize", scale=(160, 128), keep_ratio=True),
]
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(**_shapes, pipeline=[*_load, dict(type="RandomFlip", prob=0.5), dict(type="PackDetInputs")]),
)
val_dataloader = dict(
    batch_size=2,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(**_shapes, test_mode=True, pipeline=[_load[0], _load[2], _load[1], dict(type="PackDetInputs")]),
)
val_evaluator = dict(type="CocoMetric", ann_file="output/shapes/annotations.json", metric="bbox")

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=8, val_interval=4)
val_cfg = dict(type="ValLoop")
optim_wrapper = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=0.003), clip_grad=dict(max_norm=10))
