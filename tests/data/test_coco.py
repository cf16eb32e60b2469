import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from d2_ddp_guard import GuardError, check_dataset
from testing.jobs import ENVIRONMENT
from testing.records import rules
from tests.data.test_boxes import FIELDS, anything


def write(folder, coco):
    (folder / "data.json").write_text(json.dumps(coco))
    return folder / "data.json"


def test_a_sound_file_needs_neither_torch_nor_detectron2(shapes):
    code = f"""
import sys
sys.modules.update(torch=None, detectron2=None, cv2=None)
import d2_ddp_guard
report = d2_ddp_guard.check_dataset({str(shapes)!r}, num_classes=3)
print(report.findings, report.summary["images"])
d2_ddp_guard.GuardHook
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=ENVIRONMENT, timeout=60)
    assert done.stdout == "[] 12\n"
    assert done.stderr.splitlines()[-1].startswith("ModuleNotFoundError: GuardHook needs detectron2: install it")


def test_category_ids_are_numbered_as_detectron2_numbers_them(shapes, tmp_path):
    coco = json.loads(shapes.read_text())
    for each in coco["annotations"]:
        each["category_id"] = each["category_id"] * 10 - 10
    for each in coco["categories"]:
        each["id"] = each["id"] * 10 - 10
    assert rules(write(tmp_path, coco), num_classes=3) == []
    coco["categories"].append({"id": 10, "name": "again"})
    assert rules(write(tmp_path, coco), num_classes=3) == ["category-invalid"]


def test_a_stale_bbox_mode_key_does_no_harm(shapes, tmp_path):
    coco = json.loads(shapes.read_text())
    for each in coco["annotations"]:
        each.update(bbox_mode=0, segmentation=[])
    assert rules(write(tmp_path, coco)) == []


@pytest.mark.parametrize("content", [b"", b'{"images": [', b"[]", b'{"a": 1}', b"\xff\xfe\x00", b"[" * 100_000])
def test_another_kind_of_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "odd.json").write_bytes(content)
    with pytest.raises(GuardError, match=r"cannot read .*odd\.json: "):
        check_dataset(tmp_path / "odd.json")


@given(
    st.sampled_from(["images", "annotations", "categories"]),
    st.sampled_from([*FIELDS, "image_id", "name", "file_name", "width"]),
    anything,
)
def test_no_value_in_a_file_gives_a_bare_traceback(shapes, tmp_path_factory, section, key, value):
    coco = json.loads(shapes.read_text())
    coco[section][0][key] = value
    try:
        findings = check_dataset(write(tmp_path_factory.getbasetemp(), coco), num_classes=3).findings
    except GuardError as refusal:
        findings = refusal.findings
    assert all(finding.message for finding in findings)
