"""`register_dataset` and --data, through detectron2's own loader, evaluator and trainer."""

import json
import logging
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, get_detection_dataset_dicts
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Instances

from d2_ddp_guard import GuardError, check_dataset, register_dataset
from d2_ddp_guard.cli.train import main
from d2_ddp_guard.integrations.d2.loading import datasets
from testing import exports
from testing.commands import TINY, TRAIN_NET, Command
from testing.jobs import headlines
from tests.formats.helpers import BOX, coco, lay_out, voc_with
from tests.formats.test_folders import ROBOFLOW


@pytest.fixture(autouse=True)
def catalogues_restored():
    before = set(DatasetCatalog)
    yield
    for name in set(DatasetCatalog) - before:
        DatasetCatalog.remove(name)
        MetadataCatalog.pop(name, None)


@pytest.mark.parametrize("writer", [*exports.WRITERS, None], ids=lambda writer: getattr(writer, "__name__", "coco"))
def test_what_the_stock_mapper_yields_scores_perfectly_in_the_stock_evaluator(shapes, tmp_path, writer):
    assert register_dataset("parts", exports.export(writer, shapes, tmp_path / "set") if writer else shapes) == [
        "parts"
    ]
    assert sorted(MetadataCatalog.get("parts").thing_classes) == sorted(exports.load(shapes)[0])
    has_masks = writer not in exports.WITHOUT_POLYGONS
    mapper = DatasetMapper(True, augmentations=[], image_format="BGR", use_instance_mask=has_masks)
    evaluator = COCOEvaluator("parts", ("bbox",), distributed=False, output_dir=str(tmp_path), use_fast_impl=False)
    evaluator.reset()
    objects = 0
    for sample in map(mapper, get_detection_dataset_dicts("parts")):
        truth = sample["instances"]
        objects += len(truth.gt_masks if has_masks else truth)
        found = Instances(truth.image_size, pred_boxes=truth.gt_boxes, pred_classes=truth.gt_classes)
        found.scores = torch.ones(len(truth))
        evaluator.process([sample], [{"instances": found}])
    assert objects == 33 and evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)


def test_splits_get_names_of_their_own_unless_the_images_choose_one(tmp_path):
    lay_out(tmp_path, ROBOFLOW | {"data.yaml": "names: [cat]"})
    assert register_dataset("a", tmp_path / "data.yaml") == ["a_train", "a_val"] and "a" not in DatasetCatalog
    assert register_dataset("b", tmp_path, images=tmp_path / "valid" / "images") == ["b"]
    assert DatasetCatalog.get("b") == DatasetCatalog.get("a_val") != DatasetCatalog.get("a_train")
    with pytest.raises(ValueError, match='"a_train" is already registered'):
        register_dataset("a", tmp_path)


@pytest.mark.parametrize("files", [{"a.txt": BOX}, {"a.json": coco("cat")}], ids=["yolo", "coco"])
def test_labels_without_any_image_are_refused(tmp_path, files):
    with pytest.raises(GuardError, match="none of its images was found"):
        register_dataset("a", lay_out(tmp_path / "set", files))
    assert "a" not in DatasetCatalog


def test_what_is_left_out_is_logged_and_checks_name_the_line(tmp_path, caplog, monkeypatch):
    register_dataset("a", lay_out(tmp_path, {"a.txt": f"{BOX}0 1\n0 0.99 0.5 0.2 0.2", "a.jpg": ()}))
    monkeypatch.setattr(logging.getLogger("detectron2.guard"), "handlers", [caplog.handler])
    records = DatasetCatalog.get("a")
    assert "loses 1 of 3 shapes: those that cannot be read" in caplog.text
    assert [each.examples[0]["line"] for each in check_dataset("a").findings] == [2, 3]
    assert datasets.read_loaded("a", records).table.origin is not None
    records[0]["annotations"][0]["bbox"][0] += 1  # the records are the caller's, and are then checked as records
    assert datasets.read_loaded("a", records).table.origin is None and DatasetCatalog.get("a") != records


def test_what_is_not_read_is_logged_and_reaches_the_preflight(tmp_path, caplog, monkeypatch):
    files = {"a.txt": BOX, "a.jpg": (), "more/b.jpg": (), "more/list.txt": "b.jpg 5,5,40,30,0"}
    register_dataset("a", lay_out(tmp_path, files))
    monkeypatch.setattr(logging.getLogger("detectron2.guard"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "detectron2.guard"):
        DatasetCatalog.get("a")
    assert "warning[annotations-unread]" in caplog.text and "Not read: 1 image" in caplog.text
    assert [each.rule for each in check_dataset("a").findings] == ["annotations-unread"]


def test_a_difficult_object_is_trained_on_and_not_scored(tmp_path):
    files = {f"{split}/a.xml": voc_with(("cat", ""), ("cat", "<difficult>1</difficult>")) for split in ("train", "val")}
    register_dataset("a", lay_out(tmp_path, files | {"train/a.jpg": (), "val/a.jpg": ()}))
    mapper = DatasetMapper(True, augmentations=[], image_format="BGR")
    assert len(mapper(DatasetCatalog.get("a_train")[0])["instances"]) == 2
    easy = mapper(record := DatasetCatalog.get("a_val")[0])["instances"]
    found = Instances(easy.image_size, pred_boxes=easy.gt_boxes, pred_classes=easy.gt_classes, scores=torch.ones(1))
    evaluator = COCOEvaluator("a_val", ("bbox",), distributed=False, output_dir=str(tmp_path), use_fast_impl=False)
    evaluator.reset()
    evaluator.process([record], [{"instances": found}])
    assert evaluator.evaluate()["bbox"]["AP50"] == pytest.approx(100)


def test_the_metadata_of_keypoints_and_of_panoptic_files(tmp_path):
    content = coco("person")
    content["categories"][0]["keypoints"] = ["nose", "left_eye", "right_eye"]
    register_dataset("points", lay_out(tmp_path, {"a.json": content, "a.jpg": ()}) / "a.json")
    assert MetadataCatalog.get("points").keypoint_flip_map == [("left_eye", "right_eye")]

    content["categories"] = [{"id": 5, "name": "sky", "isthing": 0}, {"id": 9, "name": "cat", "isthing": 1}]
    segments = [{"id": at, "category_id": at, "bbox": [1, 1, 9, 9], "iscrowd": 0} for at in (5, 9)]
    content["annotations"] = [{"image_id": 1, "file_name": "a.png", "segments_info": segments}]
    register_dataset("panoptic", lay_out(tmp_path, {"all.json": content, "all/a.png": ()}) / "all.json")
    (record,) = DatasetCatalog.get("panoptic")
    assert [(each["category_id"], each["isthing"]) for each in record["segments_info"]] == [(0, False), (1, True)]
    assert record["file_name"] == f"{tmp_path}/a.jpg"


def test_the_script_refuses_a_folder_that_is_no_dataset_in_one_line(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--config-file", str(TINY), "--data", "a", str(tmp_path), str(tmp_path)])
    assert "no annotations" in capsys.readouterr().err.splitlines()[-1]


def train(folder, path, images, *overrides, ranks=2, names=("data", "data")):
    sets = ["DATASETS.TRAIN", f'("{names[0]}",)', "DATASETS.TEST", f'("{names[1]}",)', "OUTPUT_DIR", "out"]
    flags = ["--guard", "--num-gpus", ranks, "--config-file", TINY, "--data", "data", path, images]
    return Command(folder, TRAIN_NET, *flags, *sets, *overrides)


def scores(run):
    return json.loads((run.folder / "out" / "metrics.json").read_text().splitlines()[-1])


@pytest.mark.slow
def test_two_ranks_train_and_score_the_splits_of_a_folder_and_stop_for_a_bad_line(shapes, tmp_path):
    folder = tmp_path / "set"
    for split in ("train", "valid"):
        exports.export(exports.yolo, shapes, folder / split)
    quick, names = ["SOLVER.MAX_ITER", 2, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.0"], ("data_train", "data_val")
    good = train(tmp_path / "good", folder, folder, *quick, names=names)
    assert good.finish() == 0 and {"bbox/AP", "segm/AP"} <= scores(good).keys(), good.output
    assert "as YOLO" in good.output and headlines(good.output) == ["splits-overlap"]  # both splits hold the same images

    (folder / "train" / "labels" / "1.txt").write_text("\n7 0.5 0.5 0.2 0.2\n")
    bad = train(tmp_path / "bad", folder, folder, *quick, names=names)
    assert bad.finish() == 1 and "train/labels/1.txt, line 2: its class is 7" in bad.output, bad.output


def in_whole_pixels(source, folder):
    """Training is chaotic: a last bit of a box, or another order of the images, moves AP as another seed does."""
    content = json.loads(source.read_text())
    numbers = {image["id"]: int(image["file_name"].removesuffix(".jpg")) for image in content["images"]}
    for image in content["images"]:
        image["id"] = numbers[image["id"]]
    for each in content["annotations"]:
        points = np.round(each["segmentation"]).reshape(-1, 2)
        box = [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]
        each.update(image_id=numbers[each["image_id"]], segmentation=[points.ravel().tolist()], bbox=box)
    (lay_out(folder, {"coco.json": content}) / "images").symlink_to(source.parent / "images")
    return folder / "coco.json"


@pytest.mark.slow
def test_fruits_nuts_reaches_the_same_ap_from_yolo_and_labelme_files_as_from_coco(real_data, tmp_path):
    annotations, results = in_whole_pixels(real_data / "fruits-nuts" / "trainval.json", tmp_path), {}
    for name, writer in {"COCO": None, "YOLO": partial(exports.yolo, decimals=10), "LabelMe": exports.labelme}.items():
        path = exports.export(writer, annotations, tmp_path / f"{name} files") if writer else annotations
        run = train(tmp_path / name, path, tmp_path / "images", "SEED", 1, ranks=1)
        assert run.finish(900) == 0, run.output
        results[name] = {key: scores(run)[key] for key in ("bbox/AP50", "bbox/AP", "segm/AP50", "segm/AP")}
    print(results)
    assert results["COCO"] == results["YOLO"] == results["LabelMe"] and results["COCO"]["bbox/AP50"] > 80


def test_the_repair_of_a_registered_folder_leaves_that_folder_readable(tmp_path):
    for split in ("train", "val"):
        lay_out(tmp_path / "set" / split, {"annotations.json": coco("cat"), "a.jpg": ()})
    register_dataset("things", tmp_path / "set")
    advice = datasets.read_registered("things_train").table.advice("correct them")
    assert f"fix {tmp_path / 'set'} -o {tmp_path / 'set.fixed'}/" in advice
