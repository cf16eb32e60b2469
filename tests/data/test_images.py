import json
import os
import shutil
import sys

import numpy as np
import pytest
from detectron2.data import DatasetMapper
from detectron2.data.detection_utils import read_image
from PIL import Image

from d2_ddp_guard import check_dataset
from d2_ddp_guard.data.checks import examine_training_data
from d2_ddp_guard.data.probing import Probing, has_seen_enough
from d2_ddp_guard.data.readers.records import table_from_records
from d2_ddp_guard.data.requirements import Requirements
from d2_ddp_guard.data.rules.classes import Head
from testing.records import edited, first

NOISE = np.random.default_rng(0).integers(0, 255, (40, 60, 3), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    Image.fromarray(NOISE).save(tmp_path / "a.jpg")
    Image.fromarray(NOISE).save(tmp_path / "b.png")
    turned = Image.Exif()
    turned[274] = 6
    Image.fromarray(NOISE).save(tmp_path / "turned.jpg", exif=turned)
    for name in ("sub/c.jpg", "UP.JPG", "cafe\u0301.jpg"):
        shutil.copy(tmp_path / "a.jpg", tmp_path / name)
    jpeg, png = (tmp_path / "a.jpg").read_bytes(), (tmp_path / "b.png").read_bytes()
    contents = {"empty.jpg": b"", "text.jpg": b"<html>", "cut.jpg": jpeg[:-400], "cut.png": png[:-400]}
    for name, content in {
        **contents,
        "padded.jpg": jpeg + bytes(99),
        "hollow.png": png[:99] + bytes(99) + png[198:],
    }.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def record(name, width=60, height=40):
    return {"file_name": name, "width": width, "height": height}


def map_it(folder, entry):
    return DatasetMapper(True, augmentations=[], image_format="BGR")(
        {**entry, "file_name": str(folder / entry["file_name"])}
    )


@pytest.mark.parametrize(
    ("entry", "rule", "said"),
    [
        (record("none.jpg"), "image-missing", "image folder"),
        (record("sub\\c.jpg"), "image-missing", "backslashes"),
        (record("up.jpg"), "image-missing", "letter case"),
        (record("b.jpg"), "image-missing", "extension"),
        (record("caf\u00e9.jpg"), "image-missing", "accents"),
        (record("/home/them/a.jpg"), "image-missing", "another machine"),
        (record("C:\\data\\a.jpg"), "image-missing", "another machine"),
        (record("empty.jpg"), "image-unreadable", "empty"),
        (record("text.jpg"), "image-unreadable", "not an image"),
        (record("cut.jpg"), "image-unreadable", "truncated"),
        (record("cut.png"), "image-unreadable", "truncated"),
        (record("a.jpg", 40, 60), "image-size-mismatch", "no EXIF"),
        (record("turned.jpg"), "image-size-mismatch", "EXIF rotation explains"),
        (record("a.jpg", 120, 80), "image-size-mismatch", "resized"),
    ],
    ids=str,
)
def test_each_fault_crashes_stock_and_is_explained(folder, entry, rule, said):
    (finding,) = check_dataset([entry], images=folder).findings
    assert finding.rule == rule and said in str(finding)
    with pytest.raises((OSError, ValueError)):
        map_it(folder, entry)


@pytest.mark.parametrize(
    "entry", [record("UP.JPG"), record("padded.jpg"), record("turned.jpg", 40, 60), {"file_name": "b.png"}], ids=str
)
def test_near_misses(folder, entry):
    assert check_dataset([entry], images=folder).findings == [] and "image" in map_it(folder, entry)


def test_only_a_full_decode_finds_damage_inside_a_file(folder):
    quick, full = (check_dataset([record("hollow.png")], images=folder, decode=decode) for decode in (False, True))
    assert quick.findings == [] and any("pixels" in line for line in quick.not_checked)
    assert full.findings[0].rule == "image-unreadable"


def test_a_time_limit_says_how_many_were_left(folder):
    table = table_from_records([record(str(folder / "none.jpg"))] * 5, name="x")
    examined = examine_training_data([table], Requirements(), Probing(seconds=0))
    assert examined.faults == [] and examined.not_checked == ["5 of 5 image files of x"]


def palette(labels):
    image = Image.fromarray(labels).convert("P")
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return image


LABELS = np.arange(40 * 60, dtype=np.uint8).reshape(40, 60) % 3


@pytest.mark.parametrize(
    ("image", "rule"),
    [
        (Image.fromarray(np.where(LABELS == 2, 255, LABELS).astype(np.uint8)), None),
        (Image.fromarray(LABELS).convert("RGB"), None),
        (Image.fromarray(LABELS + 1), "semantic-label-invalid"),
        (palette(LABELS), "semantic-label-invalid"),
        (palette(LABELS).convert("RGB"), "semantic-label-invalid"),
        (Image.fromarray(LABELS.astype(np.uint16) * 300), "semantic-label-invalid"),
        (Image.fromarray(LABELS[:20]), "mask-size-mismatch"),
    ],
)
def test_label_images(folder, image, rule):
    image.save(folder / "labels.png")
    table = table_from_records(
        [{**record(str(folder / "a.jpg")), "sem_seg_file_name": str(folder / "labels.png")}], name="x"
    )
    faults = examine_training_data([table], Requirements(semantic_head=Head(3)), Probing()).faults
    assert [fault.finding.rule for fault in faults] == [rule] * bool(rule)
    as_read = read_image(str(folder / "labels.png"), "L")[..., 0]
    assert (as_read.shape == LABELS.shape and (as_read == LABELS)[LABELS < 2].all()) == (rule is None)


@pytest.mark.parametrize(
    ("done", "total", "share", "stops"),
    [(3000, 118_000, 0.1, True), (3000, 30_000, 0.1, False), (900, 118_000, 0.9, False), (5, 9, 1.0, True)],
)
def test_probing_settles_for_a_sample_only_if_the_whole_is_out_of_reach(done, total, share, stops):
    assert has_seen_enough(done, total, share) == stops


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse such a name")
def test_a_name_that_is_not_utf8_leads_to_its_file(folder):
    there, absent = os.fsdecode(b"caf\xe9.jpg"), os.fsdecode(b"th\xe9.jpg")
    shutil.copy(folder / "a.jpg", folder / there)
    images = [{"id": at, **record(name)} for at, name in enumerate([there, absent])]
    thing = {"id": 1, "image_id": 0, "category_id": 1, "bbox": [5, 5, 20, 20]}
    content = {"images": images, "annotations": [thing], "categories": [{"id": 1, "name": "a"}]}
    (folder / "a.json").write_text(json.dumps(content))
    (finding,) = check_dataset(folder / "a.json", images=folder).findings
    assert (finding.rule, [each["image_id"] for each in finding.examples]) == ("image-missing", [1])
    assert map_it(folder, record(there))["image"].shape == (3, 40, 60)


def test_a_missing_image_does_not_count_as_opened(shapes, tmp_path):
    source = edited(shapes, tmp_path, first("images", file_name="gone.jpg"))
    assert check_dataset(source, images=shapes.parent / "images").summary["images_probed"] == 11
