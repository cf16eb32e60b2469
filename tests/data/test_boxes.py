import json

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, BoxMode, pairwise_iou
from hypothesis import given
from hypothesis import strategies as st

from d2_ddp_guard import check_dataset
from d2_ddp_guard.data import geometry
from testing.records import XYWH, XYWHA, XYXY, rewrite, rules, scatter, with_first

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("fields", "rule"),
    [
        *[
            ({"bbox_mode": mode}, "bbox-mode-missing")
            for mode in (..., None, "XYWH_ABS", "1", 2, BoxMode.XYWH_REL, 7, 0.5)
        ],
        *[
            ({"bbox": box}, "field-invalid")
            for box in (..., None, [], [1, 2, 3], [1, 2, 3, 4, 5], "1 2 3 4", ["1", 2, 3, 4], [[1, 2, 3, 4]])
        ],
        *[({"bbox": [1, 2, number, 4]}, "box-not-finite") for number in (NAN, INF, -INF, None, 10**400)],
        ({"bbox": [9, 9, 5, 5, NAN], "bbox_mode": XYWHA}, "box-not-finite"),
        *[({"bbox": box}, "box-degenerate") for box in ([5, 5, 0, 9], [5, 5, 9, -1], [0, 0, 0, 0])],
        ({"bbox": [50, 50, 40, 60], "bbox_mode": XYXY}, "box-degenerate"),
        *[
            ({"bbox": box}, "box-outside-image")
            for box in ([-1.5, 5, 9, 9], [600, 5, 41.5, 9], [640, 5, 0.5, 9], [900, 900, 9, 9])
        ],
        ({"bbox": [900, 900, 50, 20, 30], "bbox_mode": XYWHA}, "box-outside-image"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_one_bad_box_gives_one_finding(fields, rule):
    (finding,) = check_dataset(with_first(**fields)).findings
    assert (finding.rule, finding.count, finding.examples[0]["file_name"]) == (rule, 1, "0.jpg")
    json.dumps(finding.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    "fields",
    [
        *[{"bbox_mode": mode} for mode in (1, BoxMode.XYWH_ABS, np.int64(1))],
        *[
            {"bbox": box}
            for box in ((1, 2, 3, 4), np.array([1, 2, 3, 4]), torch.tensor([1.0, 2, 3, 4]), [np.float32(1), 2, 3, 4])
        ],
        *[{"bbox": box} for box in ([-1, -1, 642, 482], [0, 0, 1, 1], [5, 5, 0.1, 0.1])],
        {"bbox": [5, 5, 80, 20, 45], "bbox_mode": XYWHA},
        {"bbox": [0, 0, 0, 0], "iscrowd": 1},
        {"iscrowd": 0.0, "segmentation": None},
    ],
    ids=str,
)
def test_near_misses_give_none(fields):
    assert rules(with_first(**fields)) == []


def test_records_without_sizes_or_objects_are_ordinary():
    assert rules([{"file_name": "a.jpg"}, {"annotations": []}, {"annotations": scatter()[0]["annotations"]}]) == []


def test_normalized_boxes_are_one_error_and_a_stray_one_is_a_warning():
    (finding,) = check_dataset(rewrite(scatter(), lambda x, y, w, h: (x / 640, y / 480, w / 640, h / 480))).findings
    assert (finding.rule, finding.severity, finding.count) == ("bbox-normalized", "error", 120)
    (stray,) = check_dataset(with_first(bbox=[0.1, 0.2, 0.3, 0.4])).findings
    assert (stray.rule, stray.severity) == ("bbox-normalized", "warning")


boxes = st.lists(st.tuples(*[st.integers(0, 500)] * 2, *[st.integers(1, 500)] * 2), min_size=2, max_size=8)


@given(boxes)
def test_the_arithmetic_agrees_with_detectron2(xywh):
    stored = np.array(xywh, dtype=float)
    xyxy = geometry.corners(stored, np.full(len(stored), XYWH))
    np.testing.assert_array_equal(xyxy, BoxMode.convert(stored, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS))
    other = xyxy[::-1].copy()
    expected = pairwise_iou(Boxes(torch.tensor(xyxy)), Boxes(torch.tensor(other))).diagonal()
    np.testing.assert_allclose(geometry.paired_iou(xyxy, other), expected, atol=1e-6)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=8,
)
FIELDS = ["bbox", "bbox_mode", "category_id", "segmentation", "iscrowd", "area", "id"]


@given(st.dictionaries(st.sampled_from(FIELDS), anything), anything)
def test_no_value_in_a_record_breaks_a_check(fields, width):
    records = with_first(**fields)[:2]
    records[1]["width"] = width
    for finding in check_dataset(records, num_classes=3).findings:
        assert json.loads(json.dumps(finding.to_json(), allow_nan=False))["rule"] == finding.rule
