"""GuardedMapper on its own, with no hook."""

import pickle

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper, build_detection_train_loader

from d2_ddp_guard import GuardedMapper, GuardError
from testing import detectors as d2


@pytest.fixture
def records(shapes):
    return d2.shapes_records(shapes)


@pytest.fixture
def stock():
    return DatasetMapper(d2.config(), True)


def test_a_sound_sample_is_untouched_also_after_pickling(records, stock):
    samples = []
    for mapper in (stock, pickle.loads(pickle.dumps(GuardedMapper(stock, num_classes=3)))):
        np.random.seed(0)
        samples.append(mapper(records[0]))
    assert samples[0].keys() == samples[1].keys() and torch.equal(samples[0]["image"], samples[1]["image"])
    assert torch.equal(*(sample["instances"].gt_boxes.tensor for sample in samples))


@pytest.mark.parametrize(
    ("box", "rule"),
    [
        ([50, 50, -20, 9], "box-degenerate"),
        ([5, 5, np.inf, 9], "box-not-finite"),
        ([90, 90, 99, 99], "box-outside-image"),
    ],
)
def test_it_sees_what_stock_flips_or_clips_and_leaves_the_sample_to_stock(records, stock, capsys, box, rule):
    records[0]["annotations"][0]["bbox"] = box
    assert len(GuardedMapper(stock)(records[0])["instances"]) == len(stock(records[0])["instances"])
    assert f"warning[{rule}]" in capsys.readouterr().err


def test_it_drops_a_box_that_the_mapper_left_empty(records, capsys):
    def flatten_first(sample, _):
        sample["instances"].gt_boxes.tensor[0] = 3

    sample = GuardedMapper(d2.Mapper(d2.config(), after=flatten_first))(records[0])
    assert len(sample["instances"]) == len(records[0]["annotations"]) - 1
    assert "filter_empty_instances" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("fault", ["bbox-mode-missing", "bbox-mode-mismatch", "num-classes-too-small"])
def test_an_error_is_raised_also_from_a_worker(records, stock, workers, fault):
    if fault == "bbox-mode-mismatch":
        d2.as_xyxy(records)
    for each in d2.objects_in(records) if fault == "bbox-mode-missing" else ():
        del each["bbox_mode"]
    mapper = GuardedMapper(stock, num_classes=1 if "classes" in fault else None)
    loader = build_detection_train_loader(records, mapper=mapper, total_batch_size=8, num_workers=workers)
    with pytest.raises(GuardError) as stop:
        next(iter(loader))
    assert stop.value.findings[0].rule == fault


def test_it_wraps_a_mapper_of_anything():
    assert [GuardedMapper(str)(3), GuardedMapper(lambda _: None)({"annotations": "odd"})] == ["3", None]
