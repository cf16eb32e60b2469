import json
import multiprocessing
import os

import numpy as np
import pytest
from PIL import Image

from d2_ddp_guard import GuardError, check_dataset
from d2_ddp_guard.runtime import cores
from testing.records import edited

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux gets workers")


@pytest.fixture(autouse=True)
def _three_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.setattr(cores, "_FEWEST_TASKS_EACH", 2)
    monkeypatch.setattr("d2_ddp_guard.data.readers.coco_objects._BYTES_AT_A_TIME", 200)
    yield
    assert not any(each.name.startswith("ForkProcess") for each in multiprocessing.active_children())


def test_only_the_command_line_forks():
    assert set(cores.in_order(lambda _: os.getpid(), 9)) == {os.getpid()}
    with cores.all_cores():
        tasks, workers = zip(*cores.in_order(lambda task: (task, os.getpid()), 9), strict=True)
    assert tasks == tuple(range(9)) and len(set(workers) - {os.getpid()}) == 3


def test_a_dead_workers_tasks_are_done_and_an_error_is_raised_in_the_parent():
    parent = os.getpid()
    with cores.all_cores():
        survived = cores.in_order(lambda task: os._exit(9) if task == 4 and os.getpid() != parent else task, 12)
        assert list(survived) == list(range(12))
        with pytest.raises(ZeroDivisionError):
            list(cores.in_order(lambda task: 1 / (task - 5), 12))


def untidy(coco):
    objects = coco["annotations"]
    del objects[3]["id"], objects[8]["image_id"], objects[30]["category_id"]
    objects[12].update(bbox=[float("nan"), 1, 2, 3], note="},{" * 300)
    objects[20].update(keypoints=[1, 2], bbox_mode=0, segmentation={"size": [4, 4], "counts": [16]})
    objects[31].update(iscrowd="0", id=objects[0]["id"])


def test_workers_and_cuts_change_no_finding(shapes, tmp_path, monkeypatch):
    path = edited(shapes, tmp_path, untidy)
    with cores.all_cores():
        shared = check_dataset(path, test_set=True)
    monkeypatch.setattr("d2_ddp_guard.data.readers.coco_objects._BYTES_AT_A_TIME", 1 << 30)
    assert shared.to_json() == check_dataset(path, test_set=True).to_json() and len(shared.findings) >= 7


@pytest.mark.parametrize(("damage", "said"), [(b'"caf\xe9"', "not valid UTF-8"), (b"[1,,2]", "breaks at line 1")])
def test_damage_in_a_field_that_is_skipped_is_still_found(shapes, tmp_path, damage, said):
    coco = json.loads(shapes.read_text())
    coco["annotations"][20]["note"] = "HERE"
    (tmp_path / "a.json").write_bytes(json.dumps(coco).encode().replace(b'"HERE"', damage))
    with cores.all_cores(), pytest.raises(GuardError, match=said):
        check_dataset(tmp_path / "a.json")


def test_workers_change_no_finding_about_a_folder_of_label_files(tmp_path, monkeypatch):
    for number in range(12):
        Image.new("RGB", (32, 24)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4")
    (tmp_path / "3.png").write_bytes(b"no image")
    (tmp_path / "7.txt").write_text("<html>")
    monkeypatch.setattr(cores, "_ITEMS_IN_A_TASK", 2)
    with cores.all_cores():
        assert len(set(cores.map_in_order(lambda _: os.getpid(), range(12)))) == 3
        shared = check_dataset(tmp_path)
    assert shared.to_json() == check_dataset(tmp_path).to_json() and len(shared.findings) >= 2


def test_workers_find_the_same_copies_between_splits(tmp_path, monkeypatch):
    draw = np.random.default_rng(0)
    for number in range(8):
        picture = Image.fromarray(draw.integers(0, 255, (6, 8, 3), dtype=np.uint8)).resize((160, 120), Image.BICUBIC)
        for split, suffix in (("train", "png"), ("val", "jpg")):
            (tmp_path / split).mkdir(exist_ok=True)
            picture.save(tmp_path / split / f"{split}{number}.{suffix}")
            (tmp_path / split / f"{split}{number}.txt").write_text("0 0.5 0.5 0.4 0.4")
    monkeypatch.setattr(cores, "_ITEMS_IN_A_TASK", 2)
    with cores.all_cores():
        shared = check_dataset(tmp_path)
    assert shared.to_json() == check_dataset(tmp_path).to_json() and len(shared.summary["pairs"]) == 8
