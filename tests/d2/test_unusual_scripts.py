"""Scripts that look like a mistake and that stock trains. They get at most a warning, and the same weights."""

import copy

import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import EvalHook
from detectron2.evaluation import COCOEvaluator
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY, GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.structures import Instances

from testing import detectors as d2
from testing.records import edited

BRIEF = {"SOLVER.MAX_ITER": 2, "MODEL.MASK_ON": False}
ONE_CLASS = {**BRIEF, "MODEL.ROI_HEADS.NUM_CLASSES": 1}


def as_one_class(batch):
    for sample in batch:
        sample["instances"].gt_classes.zero_()
    return batch


@META_ARCH_REGISTRY.register()
class ClassAgnosticRCNN(GeneralizedRCNN):
    def forward(self, batched_inputs):
        return super().forward(as_one_class(copy.deepcopy(batched_inputs)))


@ROI_HEADS_REGISTRY.register()
class WithRotatedPooler(StandardROIHeads):
    """It keeps the config's pooler for a later stage, and pools the upright proposals in its own way."""

    def __init__(self, cfg, shapes):
        cfg = cfg.clone()
        cfg.MODEL.ROI_BOX_HEAD.POOLER_TYPE = "ROIAlignV2"
        super().__init__(cfg, shapes)


def build(way, shapes, overrides=BRIEF, **parts):
    d2.register(d2.shapes_records(shapes))
    return d2.build(way, overrides, **parts)


def a_forward_renumbers_the_classes(way, shapes, folder):
    return build(way, shapes, {**ONE_CLASS, "MODEL.META_ARCHITECTURE": "ClassAgnosticRCNN"})


def a_step_renumbers_the_classes(way, shapes, folder):
    def run_step():
        trainer.optimizer.zero_grad()
        sum(trainer.model(as_one_class(next(batches))).values()).backward()
        trainer.optimizer.step()

    trainer = build(way, shapes, ONE_CLASS)
    trainer.run_step, batches = run_step, iter(trainer.data_loader)
    return trainer


def a_subset_keeps_all_annotations(way, shapes, folder):
    subset = edited(shapes, folder, lambda coco: coco.update(images=coco["images"][:4]))
    register_coco_instances("train", {}, str(subset), str(shapes.parent / "images"))
    return d2.build(way, BRIEF)


def a_loader_joins_datasets_with_other_class_lists(way, shapes, folder):
    def loader(cfg):
        records = DatasetCatalog.get("train") + DatasetCatalog.get("more")
        return build_detection_train_loader(records, mapper=DatasetMapper(cfg, True), total_batch_size=2)

    d2.register(d2.shapes_records(shapes)[:3], "more", [*d2.NAMES, "star"])
    overrides = {**BRIEF, "DATASETS.TRAIN": ("train", "more"), "MODEL.ROI_HEADS.NUM_CLASSES": 4}
    return build(way, shapes, overrides, loader=loader)


def the_test_set_has_other_class_numbers(way, shapes, folder):
    d2.register(d2.shapes_records(shapes)[:2], "test", d2.NAMES[::-1])
    trainer = build(way, shapes, {**BRIEF, "DATASETS.TEST": ("test",)})
    type(trainer).build_evaluator = staticmethod(lambda cfg, name: COCOEvaluator(name, output_dir="out"))
    return trainer


def an_evaluation_function_ignores_the_configs_test_set(way, shapes, folder):
    trainer = build(way, shapes, {**BRIEF, "DATASETS.TEST": ("left_from_the_base_config",)})
    trainer._hooks = [each for each in trainer._hooks if not isinstance(each, EvalHook)]
    trainer.register_hooks([EvalHook(0, lambda: {"score": 1.0})])
    return trainer


def a_head_takes_anchors_for_points(way, shapes, folder):
    trainer = build(way, shapes)
    trainer.model.point_anchor_generator = DefaultAnchorGenerator(sizes=[[0]], aspect_ratios=[[1.0]], strides=[4])
    return trainer


def weights_for_another_layout_are_left_in_the_config(way, shapes, folder):
    trainer = build(way, shapes, {**BRIEF, "MODEL.WEIGHTS": str(folder / "weights.pth")})
    state = trainer.model.state_dict(prefix="net.")
    torch.save({name: torch.rand(each.shape) for name, each in state.items()}, trainer.cfg.MODEL.WEIGHTS)
    trainer.resume_or_load(False)
    return trainer


def own_heads_mix_rotated_and_upright_parts(way, shapes, folder):
    mixed = {"MODEL.ROI_HEADS.NAME": "WithRotatedPooler", "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated"}
    return build(way, shapes, {**BRIEF, **mixed})


@META_ARCH_REGISTRY.register()
class WeaklyLabelledRCNN(GeneralizedRCNN):
    """A box of NaN marks an object of which only the class is known."""

    def forward(self, batched_inputs):
        labels = torch.cat([each["instances"].gt_classes for each in batched_inputs])
        boxed = [{**each, "instances": each["instances"][:-1]} for each in batched_inputs]
        losses = super().forward(boxed)
        return {**losses, "loss_cls": losses["loss_cls"] * len(labels) / 10}


def a_forward_masks_boxes_of_nan(way, shapes, folder):
    def add_a_weak_label(sample, _):
        sample["instances"] = Instances.cat([sample["instances"], sample["instances"][:1]])
        sample["instances"].gt_boxes.tensor[-1] = torch.nan

    overrides = {**BRIEF, "MODEL.META_ARCHITECTURE": "WeaklyLabelledRCNN"}
    return build(way, shapes, overrides, mapper=lambda cfg: d2.Mapper(cfg, after=add_a_weak_label))


def a_step_passes_over_a_bad_loss(way, shapes, folder):
    def run_step():
        trainer.optimizer.zero_grad()
        (loss := sum(trainer.model(next(batches)).values())).backward()
        if loss.isfinite():
            trainer.optimizer.step()

    def spoil_the_first(_module, _inputs, losses):
        return {name: each * (1 if trainer.iter else torch.nan) for name, each in losses.items()}

    trainer = build(way, shapes)
    trainer.model.register_forward_hook(spoil_the_first)
    trainer.run_step, batches = run_step, iter(trainer.data_loader)
    return trainer


def a_parameter_is_masked_with_minus_infinity(way, shapes, folder):
    trainer = build(way, shapes)
    trainer.model.prior = torch.nn.Parameter(torch.tensor([0, -torch.inf]))
    return trainer


def train(rank, script, way, shapes, folder):
    return d2.finish(globals()[script](way, shapes, folder))


@pytest.mark.parametrize(
    ("script", "way", "rule"),
    [
        (a_forward_renumbers_the_classes, "trainer", "num-classes-too-small"),
        (a_step_renumbers_the_classes, "hook", "num-classes-too-small"),
        (a_subset_keeps_all_annotations, "trainer", "objects-dropped"),
        (a_loader_joins_datasets_with_other_class_lists, "hook", "classes-differ"),
        (the_test_set_has_other_class_numbers, "hook", "classes-differ"),
        (an_evaluation_function_ignores_the_configs_test_set, "hook", "dataset-not-registered"),
        (a_head_takes_anchors_for_points, "hook", "anchors-invalid"),
        (weights_for_another_layout_are_left_in_the_config, "hook", "weights-not-loaded"),
        (own_heads_mix_rotated_and_upright_parts, "trainer", None),
        (a_forward_masks_boxes_of_nan, "hook", "box-not-finite"),
        (a_step_passes_over_a_bad_loss, "hook", "loss-not-finite"),
        (a_parameter_is_masked_with_minus_infinity, "hook", None),
    ],
)
def test_it_trains_as_stock_does(ranks, shapes, tmp_path, script, way, rule):
    job, stock = (ranks(train, script.__name__, each, shapes, tmp_path, size=1) for each in (way, "stock"))
    d2.assert_identical(job.results[0], stock.results[0])
    assert job.finding(rule).severity == "warning" if rule else job.rules() == []
