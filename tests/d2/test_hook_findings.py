"""Faults of a dataset, a model or its replicas that the hook names."""

import pytest
from detectron2.data.datasets import register_coco_instances

from testing import detectors as d2
from testing.records import edited, every

pytestmark = pytest.mark.usefixtures("empty_catalog")


def drift_late(rank, shapes):
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build("hook", {"SOLVER.MAX_ITER": 3})
    weight = trainer.model.module.roi_heads.box_predictor.cls_score.weight
    trainer.register_hooks([d2.Call(lambda _: weight.data.add_(0.1), 2, 1)])
    trainer.train()


def test_drift_after_the_last_periodic_check_is_found(ranks, shapes):
    assert ranks(drift_late, shapes).finding("replicas-drifted").iteration == 2


def train_on_file(rank, shapes, annotations, overrides):
    register_coco_instances("train", {}, str(annotations), str(shapes.parent / "images"))
    d2.build("hook", overrides).train()


def test_the_hook_names_a_repeated_category_id(ranks, shapes, tmp_path):
    def edit(coco):
        every("categories", id=lambda each: min(each["id"], 2))(coco)
        every(category_id=lambda each: min(each["category_id"], 2))(coco)

    job = ranks(train_on_file, shapes, edited(shapes, tmp_path, edit), {}, size=1)
    assert job.codes == [0] and "more than once" in job.finding("category-invalid").message


def test_the_hook_names_half_a_rotated_model(ranks, shapes):
    job = ranks(train_on_file, shapes, shapes, {"MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator"}, size=1)
    assert "only in part" in job.stopped_by("config-inconsistent").message
