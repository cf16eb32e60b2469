"""Faults that the catch-rate benchmark showed to be hard to see."""

import pytest
import torch
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, Instances, PolygonMasks

from d2_ddp_guard.integrations.d2.step.checks import FirstSamplesCheck
from d2_ddp_guard.step.calls import Call
from testing import detectors as d2
from testing.records import edited, every, scatter

MAPPERS = {
    "sound": (lambda x, y, w, h: (x, y, x + w, y + h), None),
    "loose, as after a rotation": (lambda x, y, w, h: (x - 40, y - 40, x + w + 40, y + h + 40), None),
    "amodal": (lambda x, y, w, h: (x, y, x + w, y + 1.5 * h), None),
    "left as XYWH": (lambda *box: box, "are XYWH, but are read as XYXY"),
    "converted twice": (lambda x, y, w, h: (x, y, min(2 * x + w, 640), min(2 * y + h, 480)), "already XYXY"),
    "normalized": (lambda x, y, w, h: (x / 640, y / 480, (x + w) / 640, (y + h) / 480), "fractions"),
}


@pytest.mark.parametrize("mapper", MAPPERS)
def test_the_first_samples_show_what_a_mapper_does_to_the_boxes(mapper):
    (convert, said), first, findings = MAPPERS[mapper], FirstSamplesCheck(), []
    for record in scatter(40, masks=True):
        boxes = Boxes(torch.tensor([convert(*each["bbox"]) for each in record["annotations"]]))
        masks = PolygonMasks([each["segmentation"] for each in record["annotations"]])
        findings += first.on_batch(
            None, Call(([{**record, "instances": Instances((480, 640), gt_boxes=boxes, gt_masks=masks)}],), {}), []
        )
    assert [said in finding.message for finding in findings] == ([True] if said else [])


def train_with_own_test_loader(rank, shapes, test_file):
    d2.register(d2.shapes_records(shapes))
    register_coco_instances("test", {}, str(test_file), "a folder that only this loader can resolve")
    trainer = d2.build("hook", {"DATASETS.TEST": ("test",)})
    type(trainer).build_test_loader = staticmethod(build_detection_test_loader)
    type(trainer).build_evaluator = staticmethod(lambda cfg, name: COCOEvaluator(name))
    trainer.train()


def test_the_evaluation_is_rehearsed_with_a_test_loader_of_the_users_own(ranks, shapes, tmp_path):
    job = ranks(train_with_own_test_loader, shapes, edited(shapes, tmp_path, every(area=...)), size=1)
    assert job.stopped_by("evaluation-would-fail").iteration is None and job.rules() == ["evaluation-would-fail"]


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


@pytest.mark.parametrize(("shape", "rules"), [((240, 320), ["box-outside-image"]), ((512, 640), [])])
def test_an_image_may_be_padded_but_not_shrunk_without_its_boxes(shape, rules):
    batch = []
    for record in scatter(20):
        boxes = Boxes(torch.tensor([MAPPERS["sound"][0](*each["bbox"]) for each in record["annotations"]]))
        batch.append({"image": torch.empty(3, *shape), "instances": Instances((480, 640), gt_boxes=boxes)})
    assert [finding.rule for finding in FirstSamplesCheck().on_batch(None, Call((batch,), {}), [])] == rules


def remove_masks(sample, calls):
    sample["instances"].remove("gt_masks")


def train_without_masks(rank, shapes):
    d2.register(d2.shapes_records(shapes))
    d2.build("hook", mapper=lambda cfg: d2.Mapper(cfg, after=remove_masks)).train()


def test_a_mapper_that_loses_the_masks(ranks, shapes):
    assert "your mapper" in ranks(train_without_masks, shapes, size=1).stopped_by("masks-missing").fix


def restore_boxes(record):
    for each in record["annotations"]:
        each["bbox"] = each.get("true box", each["bbox"])


def train_on_placeholders(rank, shapes, mend):
    records = d2.shapes_records(shapes)
    for each in d2.objects_in(records)[::8]:
        each["true box"], each["bbox"] = each["bbox"], [0, 0, 0, 0]
    d2.register(records)
    d2.build("hook", {"SOLVER.MAX_ITER": 1}, mapper=lambda cfg: d2.Mapper(cfg, before=mend)).train()


@pytest.mark.parametrize("mend", [restore_boxes, None])
def test_empty_boxes_that_a_mapper_fills_in_are_no_fault(ranks, shapes, mend):
    job = ranks(train_on_placeholders, shapes, mend, size=1)
    assert job.codes == [0] and ("box-degenerate" in job.rules()) == (mend is None)
