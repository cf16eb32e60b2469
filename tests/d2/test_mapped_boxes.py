"""What the first mapped samples show of a mapper."""

import pytest
import torch
from detectron2.structures import Boxes, Instances, PolygonMasks

from d2_ddp_guard.integrations.d2.step.checks import FirstSamplesCheck
from d2_ddp_guard.step.calls import Call
from testing import detectors as d2
from testing.records import scatter

pytestmark = pytest.mark.usefixtures("empty_catalog")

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
