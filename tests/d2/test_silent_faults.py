"""Settings, labels and evaluators that are legal and cannot be meant, each beside its near miss."""

import importlib.util
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2 import evaluation, model_zoo
from detectron2.config import CfgNode, LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog, build_detection_test_loader
from detectron2.data import transforms as T
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.engine import SimpleTrainer, hooks
from detectron2.modeling import build_model
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image

from d2_ddp_guard import Guard, GuardHook, check_dataset
from d2_ddp_guard.core import YACS
from d2_ddp_guard.data.checks import examine_training_data
from d2_ddp_guard.data.probing import Probing
from d2_ddp_guard.data.rules.inference import check_thresholds
from d2_ddp_guard.integrations.d2.config import LAZY, checks, needs
from d2_ddp_guard.integrations.d2.loading import datasets
from d2_ddp_guard.integrations.d2.preflight import rehearsal, schedule
from testing import detectors as d2
from testing.jobs import ROOT

SEMANTIC = {"MODEL.META_ARCHITECTURE": "SemanticSegmentor", "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32}
ROTATED = {
    "MODEL.MASK_ON": False,
    "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
    "MODEL.ROI_HEADS.NAME": "RROIHeads",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
    "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
    "MODEL.RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (1.0,) * 5,
}
SHALLOW = {
    "MODEL.RESNETS.OUT_FEATURES": ["res2"],
    "MODEL.FPN.IN_FEATURES": ["res2"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[24]],
}
SHALLOW |= {f"MODEL.{part}.IN_FEATURES": ["p2"] for part in ("RPN", "ROI_HEADS", "SEM_SEG_HEAD", "RETINANET")}


@pytest.fixture(autouse=True)
def _empty_catalog():
    yield
    for name in ("train", "test"):
        DatasetCatalog.pop(name, None)
        MetadataCatalog.pop(name, None)


@pytest.fixture
def old_numpy(monkeypatch):
    """detectron2 v0.6's evaluators use names that NumPy has removed."""
    for name, kind in {"int": int, "float": float, "str": str, "bool": bool}.items():
        if name not in vars(np):
            monkeypatch.setitem(vars(np), name, kind)


def assert_says(findings, rule, said):
    """`said` is None for a near miss."""
    assert [each.rule for each in findings] == [rule] * (said is not None) and (said or "") in str(findings)


def lazy_config(*overrides):
    return LazyConfig.apply_overrides(LazyConfig.load(str(ROOT / "configs" / "mask_rcnn_tiny_cpu.py")), list(overrides))


def requirements_of(overrides=None, mapper=None):
    cfg = d2.config({**(overrides or {}), **SHALLOW})
    return needs.requirements_of_model(build_model(cfg), mapper, cfg)


def rehearse(build_evaluator, requirements, ranks=1):
    table, evaluator = datasets.read_registered("test").table, rehearsal.try_building(build_evaluator)
    return rehearsal.examine_test_set("test", table, [table], evaluator, requirements, None, ranks)[0]


def register_file(shapes, name="test"):
    register_coco_instances(name, {}, str(shapes), str(shapes.parent / "images"))


def put(cfg, key, value):
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg[section]
    cfg[name] = value


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("MIN_SIZE_TRAIN", (72,), "set INPUT.MIN_SIZE_TRAIN in its place"),
        ("SOLVER.EVAL_PERIOD", 100, "TEST.EVAL_PERIOD"),
        ("MODEL.ROI_BOX_HEAD.NUM_CLASSES", 5, "MODEL.ROI_HEADS.NUM_CLASSES"),
        ("MODEL.NUM_CLASSES", 3, None),  # as the real key is
        ("NAME", "first try", None),
        ("MODEL.OWN_HEAD", CfgNode({"NUM_CLASSES": 5}), None),
    ],
    ids=str,
)
def test_a_real_key_at_the_wrong_level(key, value, said):
    put(cfg := d2.config(), key, value)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("size = lambda cfg: cfg.TEST.IMS_PER_BATCH", None),
        ("def size(cfg):\n  section = cfg.TEST\n  return section.get('IMS_PER_BATCH', 1)", None),
        ("def add_own_config(cfg):\n  cfg.TEST.IMS_PER_BATCH = 1", None),
        ("def setup(cfg):\n  cfg.TEST.IMS_PER_BATCH = 8 * cfg.SOLVER.IMS_PER_BATCH", "SOLVER.IMS_PER_BATCH"),
    ],
)
def test_a_key_that_loaded_code_reads_is_the_projects_own(tmp_path, monkeypatch, code, said):
    load_project(code, tmp_path, monkeypatch)
    put(cfg := d2.config(), "TEST.IMS_PER_BATCH", 8)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


def load_project(code, folder, monkeypatch):
    (folder / "project.py").write_text(code)
    project = importlib.util.module_from_spec(importlib.util.spec_from_file_location("project", folder / "project.py"))
    monkeypatch.setitem(sys.modules, "project", project)


@pytest.mark.parametrize(
    ("key", "code", "said"),
    [
        ("SOLVER.EPS", "epsilon = lambda config: config.SOLVER.EPS", None),
        ("SOLVER.EPS", "def setup(cfg):\n  cfg.SOLVER.EPS = (5,)", "did you mean SOLVER.STEPS"),
        ("train.seeds", "first = lambda cfg: cfg.train.seeds", None),
        ("train.seeds", "def first(cfg):\n  options = cfg.train\n  return options.seeds", None),
        ("train.seeds", "def setup(cfg, args):\n  cfg.train.seeds = args.seeds", "did you mean train.seed?"),
    ],
)
def test_a_key_that_loaded_code_reads_is_no_typo(tmp_path, monkeypatch, key, code, said):
    load_project(code, tmp_path, monkeypatch)
    put(cfg := d2.config() if key.isupper() else lazy_config("train.seed=1"), key, 3)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"train.lr": 0.1}, "optimizer.lr"),
        ({"max_iter": 5}, "train.max_iter"),
        ({"dataloader.total_batch_size": 8}, "dataloader.train.total_batch_size"),
        ({"train.lr": 0.1, "optimizer.lr": "${train.lr}"}, None),
        ({"train.max_iters": 5}, "did you mean train.max_iter?"),
        ({"train.max_iters": [5, 9], "train.max_iter": "${.max_iters[0]}"}, None),
        ({"train.clip_grad": 1.0}, None),
    ],
    ids=str,
)
def test_a_real_key_at_the_wrong_level_of_a_lazy_config(changes, said):
    cfg = lazy_config()
    for key, value in changes.items():
        put(cfg, key, value)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


@pytest.mark.parametrize(
    ("name", "warmup", "milestones", "said"),
    [
        ("WarmupCosineLR", 1000, (), "highest rate is 2e-06"),
        ("WarmupMultiStepLR", 1000, (200, 250), "highest rate is 1.99e-05"),
        ("WarmupMultiStepLR", 100, (0.6, 0.8), "never reaches SOLVER.BASE_LR"),
        ("WarmupMultiStepLR", 1000, (), None),  # the tutorial's: the warm-up is fitted into the run
        ("WarmupCosineLR", 100, (), None),
    ],
)
def test_a_schedule_that_never_reaches_the_rate(name, warmup, milestones, said):
    cfg = d2.config({"SOLVER.MAX_ITER": 300, "SOLVER.LR_SCHEDULER_NAME": name, "SOLVER.WARMUP_ITERS": warmup})
    cfg.SOLVER.STEPS = milestones
    scheduler = checks.stock_scheduler(cfg)
    assert_says(schedule.check_scheduler(scheduler, 0.002, 300, YACS), "learning-rate-suspect", said)
    rates = []
    for _ in range(299):
        scheduler.optimizer.step(), scheduler.step(), rates.extend(scheduler.get_last_lr())
    assert (max(rates) < 0.001) == bool(said)


@pytest.mark.parametrize(("length", "said"), [(1.0, "warmup_length"), (0.2, None)])
def test_the_schedule_of_a_lazy_config(length, said):
    multiplier = instantiate(lazy_config(f"lr_multiplier.warmup_length={length}").lr_multiplier)
    assert_says(schedule.check_scheduler(multiplier, 0.002, 400, LAZY), "learning-rate-suspect", said)


def labelled_records(folder, values, suffix="png"):
    records = []
    for index, pair in enumerate(values):
        image, labels = folder / f"{index}.bmp", folder / f"{index}-labels.{suffix}"
        Image.new("RGB", (16, 8)).save(image)
        Image.fromarray(np.tile(np.repeat(pair, 8), (8, 1)).astype("uint8")).save(labels, quality=100)
        records.append({"file_name": str(image), "sem_seg_file_name": str(labels)})
    return records


@pytest.mark.parametrize(
    ("values", "overrides", "said"),
    [
        ([(0, 255), (0, 0)], {}, "save the foreground as 1"),
        ([(0, 255)], {"MODEL.SEM_SEG_HEAD.NUM_CLASSES": 1}, "NUM_CLASSES to 2"),
        ([(255, 255)], {}, "nothing is left"),
        ([(0, 0), (0, 0)], {}, "nothing but class 0"),
        ([(0, 1)], {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": 0}, "IGNORE_VALUE to 255"),
        ([(0, 9)], {"suffix": "jpg"}, "JPEG"),
        ([(0, 255), (0, 0), (1, 255)], {}, None),
        ([(0, 1), (0, 2)], {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": 0}, None),
    ],
    ids=str,
)
def test_labels_that_cannot_be_meant(tmp_path, values, overrides, said):
    d2.register(labelled_records(tmp_path, values, overrides.pop("suffix", "png")), names=None)
    requirements = needs.requirements_of_config(d2.config({**SEMANTIC, **overrides}))
    faults = examine_training_data([datasets.read_registered("train").table], requirements, Probing()).faults
    assert_says([fault.finding for fault in faults], "semantic-label-invalid", said)


def train_on_white_masks(rank, folder, remaps):
    def remap(sample, _):
        sample["sem_seg"][sample["sem_seg"] == 255] = int(remaps)

    d2.register(labelled_records(folder, [(0, 255)] * 4), names=None)
    mapper = partial(d2.Mapper, after=remap if remaps else None)
    d2.finish(d2.build("hook", {**SEMANTIC, "SOLVER.MAX_ITER": 1}, mapper=mapper))


@pytest.mark.parametrize("remaps", [False, True])
def test_a_mapper_may_give_255_its_class(ranks, tmp_path, remaps):
    findings = ranks(train_on_white_masks, tmp_path, remaps, size=1).findings(0)
    assert [each.rule for each in findings if each.severity != "note"] == ["semantic-label-invalid"] * (not remaps)


EYES = ["nose", "left_eye", "right_eye"]
POINTS = [9, 9, 2, 5, 5, 2, 12, 5, 1]


@pytest.mark.parametrize(
    ("names", "pairs", "flip", "points", "said"),
    [
        (EYES, [], "horizontal", POINTS, "does not swap left_eye with right_eye"),
        (["LHip", "RHip", "Head"], [("LHip", "Head")], "horizontal", POINTS, "LHip with RHip"),
        (["topleft", "topright", "tip"], [], "horizontal", POINTS, "topleft with topright"),
        (["corner"] * 3, [], "horizontal", POINTS, "a name of its own"),
        (EYES, [EYES[1:]], "vertical", POINTS, "vertical flip"),
        (EYES, [EYES[1:]], "none", [0.5, 0.4, 2] * 3, "fractions"),
        (EYES, [EYES[1:]], "none", [9, 9, 0] * 3, "marked as labelled"),
        (EYES, [EYES[:0:-1]], "horizontal", POINTS, None),
        (EYES, [], "none", POINTS, None),
        (["head", "tail", "left_fin"], [], "horizontal", POINTS, None),
        (["l", "leg", "reg"], [], "vertical", POINTS, None),
    ],
    ids=str,
)
def test_keypoints_that_cannot_be_meant(shapes, names, pairs, flip, points, said):
    records = d2.shapes_records(shapes)
    for each in d2.objects_in(records):
        each["keypoints"] = points
    d2.register(records)
    MetadataCatalog.get("train").set(keypoint_names=names, keypoint_flip_map=pairs)
    head = {"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3, "INPUT.RANDOM_FLIP": flip}
    requirements = needs.requirements_of_config(d2.config(head))
    faults = examine_training_data([datasets.read_registered("train").table], requirements, None).faults
    assert_says([fault.finding for fault in faults], "keypoints-invalid", said)


@pytest.mark.parametrize(
    ("order", "said"), [([0, 2, 1], None), ([0, 1, 2], "does not swap"), (None, "has no keypoint_h")]
)
def test_the_built_mapper_wins_over_the_flip_map(shapes, order, said):
    records = d2.shapes_records(shapes)
    for each in d2.objects_in(records):
        each["keypoints"] = POINTS
    d2.register(records)
    MetadataCatalog.get("train").set(keypoint_names=EYES, keypoint_flip_map=[])
    options = {"use_keypoint": True, "keypoint_hflip_indices": order}
    mapper = DatasetMapper(True, augmentations=[T.RandomFlip()], image_format="BGR", **options)
    head = {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3,
        "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    }
    faults = examine_training_data(
        [datasets.read_registered("train").table], requirements_of(head, mapper), None
    ).faults
    assert_says([fault.finding for fault in faults], "keypoints-invalid", said)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.7}, "MODEL.ROI_HEADS.SCORE_THRESH_TEST is 0.7"),
        ({**d2.FAMILIES["retinanet"], "MODEL.RETINANET.SCORE_THRESH_TEST": 0.5}, "RETINANET.SCORE_THRESH_TEST is"),
        ({**d2.FAMILIES["retinanet"], "MODEL.RETINANET.TOPK_CANDIDATES_TEST": 1}, "TOPK_CANDIDATES_TEST to at least"),
        ({"MODEL.ROI_HEADS.NMS_THRESH_TEST": 1.0}, "keeps its duplicates"),
        ({"MODEL.RPN.POST_NMS_TOPK_TEST": 1}, "MODEL.RPN.POST_NMS_TOPK_TEST to at least"),
        ({**d2.FAMILIES["retinanet"], "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.7}, None),
        ({"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.2, "MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.1}, None),  # nothing overlaps
        (SEMANTIC, 'reads "instances"'),
    ],
    ids=lambda each: str(each)[-50:],
)
def test_test_time_settings(shapes, overrides, said):
    register_file(shapes)
    findings = rehearse(partial(evaluation.COCOEvaluator, "test"), requirements_of(overrides))
    assert_says(findings, "evaluation-would-mislead", said)


def test_the_settings_of_a_lazy_config(shapes, tmp_path):
    records = d2.shapes_records(shapes)
    records[0]["annotations"] = []
    d2.register(records, "test")
    cfg = lazy_config(
        "model.roi_heads.box_predictor.test_score_thresh=0.8", "dataloader.test.dataset.filter_empty=True"
    )
    requirements = needs.requirements_of_model(instantiate(cfg.model), None, cfg)
    threshold, emptied = rehearse(partial(evaluation.COCOEvaluator, "test", output_dir=str(tmp_path)), requirements)
    assert "model.roi_heads.box_predictor.test_score_thresh is 0.8" in threshold.message
    assert "1 image" in emptied.message and "filter_empty to False" in emptied.fix


def own_lazy_script(rank, shapes, *overrides):
    register_file(shapes, "shapes")
    cfg = lazy_config("train.output_dir=out", *overrides)
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    scheduling = hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    trainer.register_hooks([scheduling, hooks.EvalHook(0, dict), GuardHook(cfg=cfg)])
    trainer.train(0, 3)


@pytest.mark.slow
def test_a_lazy_script_with_an_evaluation_function_of_its_own(ranks, shapes):
    faults = "model.roi_heads.box_predictor.test_score_thresh=0.8", "lr_multiplier.warmup_length=1.0"
    assert ranks(own_lazy_script, shapes, size=1).rules() == []
    job = ranks(own_lazy_script, shapes, *faults, size=1)
    assert job.codes == [0] and job.rules() == ["learning-rate-suspect", "evaluation-would-mislead"]


def rows_of_boxes(count, step, classes=1):
    objects = [
        {"bbox": [step * at, 0, 10, 10], "bbox_mode": BoxMode.XYWH_ABS, "category_id": at % classes}
        for at in range(count)
    ]
    return [{"file_name": "a.png", "image_id": 1, "width": 2000, "height": 20, "annotations": objects}]


@pytest.mark.parametrize(
    ("records", "overrides", "said"),
    [
        (rows_of_boxes(20, 5), {"MODEL.ROI_HEADS.NMS_THRESH_TEST": 0.3}, "NMS_THRESH_TEST to about 0.5"),
        (rows_of_boxes(20, 2), {}, "NMS_THRESH_TEST to about 0.7"),
        (rows_of_boxes(20, 5), {}, None),
        (rows_of_boxes(20, 2, classes=3), {}, None),
        (rows_of_boxes(150, 12), {"TEST.DETECTIONS_PER_IMAGE": 200}, "max_dets_per_image to at least 150"),
        (rows_of_boxes(150, 12, classes=3), {"TEST.DETECTIONS_PER_IMAGE": 200}, None),
    ],
    ids=lambda each: str(each)[-40:],
)
def test_limits_against_crowded_images(tmp_path, records, overrides, said):
    d2.register(records, "test")
    requirements = requirements_of({"MODEL.MASK_ON": False, "MODEL.RPN.POST_NMS_TOPK_TEST": 500, **overrides})
    findings = rehearse(partial(evaluation.COCOEvaluator, "test", output_dir=str(tmp_path)), requirements)
    assert_says(findings, "evaluation-would-mislead", said)


@pytest.mark.parametrize(("id_map", "said"), [(None, "each is 1 below"), ({1: 0, 2: 1, 3: 2}, None)])
def test_records_scored_against_a_file_of_their_own(shapes, id_map, said):
    d2.register(d2.shapes_records(shapes), "test")
    MetadataCatalog.get("test").set(
        json_file=str(shapes), **{"thing_dataset_id_to_contiguous_id": id_map} if id_map else {}
    )
    assert_says(
        rehearse(partial(evaluation.COCOEvaluator, "test"), requirements_of()), "evaluation-would-mislead", said
    )


def test_an_evaluator_of_another_dataset(shapes, tmp_path):
    coco = json.loads(shapes.read_text())
    for each in coco["annotations"]:
        each["bbox"] = [0, 0, 5, 5]
    (tmp_path / "other.json").write_text(json.dumps(coco))
    register_file(shapes), register_file(tmp_path / "other.json", "train")
    findings = rehearse(partial(evaluation.COCOEvaluator, "train"), requirements_of())
    assert_says(findings, "evaluation-would-mislead", "score AP50 0.0 against the evaluator")


@pytest.mark.parametrize(
    ("kinds", "overrides", "said"),
    [
        (["COCOEvaluator"], ROTATED, "use RotatedCOCOEvaluator"),
        (["RotatedCOCOEvaluator"], ROTATED, None),
        (["COCOEvaluator"], d2.FAMILIES["rpn"], None),
        (["COCOEvaluator", "COCOEvaluator"], {}, 'both return "bbox"'),
        (["COCOPanopticEvaluator"], {}, ".thing_dataset_id_to_contiguous_id"),
        (["CityscapesSemSegEvaluator"], {}, 'reads "sem_seg"'),
    ],
    ids=lambda each: str(each)[-40:],
)
def test_evaluators_against_the_model(shapes, kinds, overrides, said):
    register_file(shapes)
    findings = rehearse(lambda: [getattr(evaluation, kind)("test") for kind in kinds], requirements_of(overrides))
    assert_says(findings, "evaluation-would-fail", said)


def test_cityscapes_needs_its_files(shapes, tmp_path):
    register_file(shapes)
    MetadataCatalog.get("test").gt_dir = str(tmp_path)
    build, requirements = partial(evaluation.CityscapesInstanceEvaluator, "test"), requirements_of()
    assert "no file matches" in str(rehearse(build, requirements))
    (tmp_path / "ulm").mkdir(), (tmp_path / "ulm" / "a_gtFine_instanceIds.png").touch()
    assert "no file matches" not in str(rehearse(build, requirements))


@pytest.mark.parametrize(
    ("metadata", "options", "rule", "said"),
    [
        ({}, {}, "", None),
        ({"stuff_classes": None}, {}, "evaluation-would-fail", 'set MetadataCatalog.get("test").stuff_classes'),
        ({"ignore_label": 0}, {}, "evaluation-would-fail", "labels hold 255"),
        ({"stuff_classes": ["tile"]}, {}, "evaluation-would-mislead", "the background too"),
        ({}, {"distributed": False}, "evaluation-would-mislead", "distributed=True to SemSegEvaluator"),
    ],
    ids=str,
)
def test_semantic_evaluation(tmp_path, old_numpy, metadata, options, rule, said):
    d2.register(labelled_records(tmp_path, [(0, 1), (1, 255)]), "test", names=None)
    about = {"stuff_classes": ["floor", "tile"], "ignore_label": 255, **metadata}
    MetadataCatalog.get("test").set(**{key: value for key, value in about.items() if value is not None})
    requirements = requirements_of({**SEMANTIC, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 2})
    assert_says(rehearse(partial(evaluation.SemSegEvaluator, "test", **options), requirements, ranks=2), rule, said)


def test_an_evaluator_that_is_older_than_numpy(tmp_path):
    d2.register(labelled_records(tmp_path, [(0, 1)]), "test", names=None)
    MetadataCatalog.get("test").set(stuff_classes=["floor", "tile"], ignore_label=255)
    evaluator, said = evaluation.SemSegEvaluator("test"), None
    try:
        evaluator.reset(), evaluator.process(DatasetCatalog.get("test"), [{"sem_seg": torch.zeros(2, 8, 16)}])
    except AttributeError:
        said = "older than 1.24"
    requirements = requirements_of({**SEMANTIC, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 2})
    assert_says(rehearse(lambda: evaluator, requirements), "evaluation-would-fail", said)


VOC = (
    "<annotation><size><width>64</width><height>64</height></size><object><name>disc</name><pose>Left</pose>"
    "<truncated>0</truncated><difficult>0</difficult>"
    "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax></bndbox></object></annotation>"
)


@pytest.mark.parametrize(
    ("last", "said"),
    [(VOC, None), (VOC.replace("<pose>Left</pose>", ""), "4.xml"), (VOC.replace(">30<", ">30.5<"), "30.5")],
    ids=["sound", "no pose", "fractions"],
)
def test_pascal_voc_evaluation(tmp_path, old_numpy, last, said):
    (tmp_path / "Annotations").mkdir(), (tmp_path / "ImageSets" / "Main").mkdir(parents=True)
    (tmp_path / "ImageSets" / "Main" / "val.txt").write_text("1\n2\n3\n4\n")
    for number, text in enumerate([VOC, VOC, VOC, last], 1):
        (tmp_path / "Annotations" / f"{number}.xml").write_text(text)
    register_pascal_voc("test", str(tmp_path), "val", 2012, d2.NAMES)
    findings = rehearse(
        partial(evaluation.PascalVOCDetectionEvaluator, "test"), requirements_of({"MODEL.MASK_ON": False})
    )
    assert_says(findings, "evaluation-would-fail", said)


@pytest.mark.parametrize("scale", [1, 2])
def test_a_guard_explains_an_evaluation_that_the_script_runs_itself(shapes, tmp_path, scale):
    def model(batch):
        (record,) = (each for each in DatasetCatalog.get("test") if each["image_id"] == batch[0]["image_id"])
        boxes = [BoxMode.convert(each["bbox"], each["bbox_mode"], BoxMode.XYXY_ABS) for each in record["annotations"]]
        classes = torch.tensor([each["category_id"] for each in record["annotations"]])
        found = {"pred_boxes": Boxes(torch.tensor(boxes) * scale), "pred_classes": classes, "scores": classes * 0 + 0.9}
        return [{"instances": Instances((1, 1), **found)}]

    register_file(shapes)
    with Guard(output_dir=tmp_path) as guard:
        loader = build_detection_test_loader(d2.config(), "test")
    evaluator = evaluation.COCOEvaluator("test", max_dets_per_image=200)
    assert evaluation.inference_on_dataset(model, loader, evaluator)["bbox"]["AP50"] // 50 == 2 * (scale == 1)
    assert_says(guard.findings, "scores-mismatched", "scaled by 2 across" if scale == 2 else None)


def test_the_tutorial_is_quiet(shapes):
    register_file(shapes, "train")
    cfg = get_cfg()
    cfg.merge_from_file(model_zoo.get_config_file("COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"))
    cfg.merge_from_list(["DATASETS.TRAIN", ("train",), "DATASETS.TEST", (), "MODEL.ROI_HEADS.NUM_CLASSES", 3])
    cfg.merge_from_list(
        ["SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 0.00025, "SOLVER.MAX_ITER", 300, "SOLVER.STEPS", []]
    )
    cfg.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 128, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.7])
    assert check_dataset(None, cfg=cfg).findings == []


@pytest.mark.slow
def test_no_config_of_the_model_zoo_is_accused():
    zoo, accused, seen = Path(model_zoo.__file__).with_name("configs"), {}, 0
    for path in [*zoo.glob("*/*.yaml"), *zoo.glob("[A-Zn]*/*.py")]:
        if path.stem.startswith(("mmdet", "torchvision")):
            continue
        cfg = model_zoo.get_config(str(path.relative_to(zoo)))
        if isinstance(cfg, CfgNode):
            cfg.MODEL.DEVICE, cfg.MODEL.RESNETS.DEPTH = "meta", 50
            scheduled = checks.stock_scheduler(cfg), cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, YACS
        else:
            scheduled = instantiate(cfg.lr_multiplier), cfg.optimizer.lr, cfg.train.max_iter, LAZY
            if "fcos" in path.stem:  # v0.6 cannot build its head with GroupNorm
                cfg.model.head.norm = ""
        with torch.device("meta"):
            model = build_model(cfg) if isinstance(cfg, CfgNode) else instantiate(cfg.model)
        requirements = needs.requirements_of_model(model, None, cfg)
        found = [
            *checks.check_config(cfg),
            *checks.check_configured_rate(cfg),
            *schedule.check_scheduler(*scheduled),
            *check_thresholds(requirements.inference),
        ]
        found += [cap for cap in requirements.inference.caps if cap.value < 1000] + [requirements.test_filter]
        accused[str(path)], seen = list(filter(None, found)), seen + bool(requirements.inference.outputs)
    assert {name: found for name, found in accused.items() if found} == {} and seen == len(accused) > 80
