"""detectron2 under `install()`: its trainers, a trainer with a step of its own, and a loop with none."""

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import build_detection_train_loader
from detectron2.engine import DefaultTrainer
from detectron2.modeling import META_ARCH_REGISTRY, build_model
from detectron2.solver import build_optimizer
from detectron2.structures import BoxMode
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage

from d2_ddp_guard import Guard, GuardHook, install
from testing import detectors, loops, unedited


def configure(rank, shapes, fault, overrides=()):
    records = detectors.shapes_records(shapes)
    for each in (each for record in records for each in record["annotations"]) if fault == "xyxy" else ():
        each["bbox"] = BoxMode.convert(each["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
    detectors.register(records)
    faults = {"classes": {"MODEL.ROI_HEADS.NUM_CLASSES": 2}, "typo": {"DATASETS.TRAIN": ("shape",)}}
    seed_all_rng(1 + rank)
    return detectors.config({"SOLVER.MAX_ITER": 3, **faults.get(fault, {}), **dict(overrides)})


def plain_loop(rank, shapes, way, fault=""):
    if way == "install":
        install()
    cfg = configure(rank, shapes, fault)
    model = unedited.wrapped(build_model(cfg))
    optimizer, loader = build_optimizer(cfg, model), build_detection_train_loader(cfg)
    with EventStorage(100) as storage:
        batches = Guard(model, output_dir="out").steps(loader) if way == "guard" else loader
        for storage.iter, batch in zip(range(100, 103), batches, strict=False):
            optimizer.zero_grad()
            sum(model(batch).values()).backward()
            optimizer.step()
    return loops.weights(model)


def test_a_plain_loop_gets_the_dataset_checks_and_stocks_weights(ranks, shapes):
    job = ranks(plain_loop, shapes, "install")
    assert job.results == ranks(plain_loop, shapes, "stock").results and job.rules() == []
    assert "on 2 ranks: the dataset as a whole, boxes and labels" in job.output() and "not checked" not in job.output()


@pytest.mark.parametrize(("way", "size"), [("install", 2), ("guard", 1)])
def test_wrong_boxes_stop_a_plain_loop(ranks, shapes, way, size):
    ranks(plain_loop, shapes, way, "xyxy", size=size).stopped_by("bbox-mode-mismatch")


def test_the_key_of_the_class_count_is_named_in_a_plain_loop(ranks, shapes):
    job = ranks(plain_loop, shapes, "install", "classes", size=1)
    assert "MODEL.ROI_HEADS.NUM_CLASSES to 3" in job.finding("num-classes-too-small").fix
    assert job.stopped_by("num-classes-too-small").iteration == 100  # once the labels have reached the model


def forgetful_loop(rank, shapes, loads):
    install()
    cfg = configure(rank, shapes, "", {"MODEL.WEIGHTS": "start.pth"})
    torch.save({"model": build_model(cfg).state_dict()}, "start.pth")
    model = build_model(cfg)
    if loads:
        DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    optimizer, batches = build_optimizer(cfg, model), iter(build_detection_train_loader(cfg))
    with EventStorage():
        sum(model(next(batches)).values()).backward()
        optimizer.step()


@pytest.mark.parametrize("loads", [False, True])
def test_weights_that_a_plain_loop_never_loads_are_named(ranks, shapes, loads):
    assert ranks(forgetful_loop, shapes, loads, size=1).rules() == ["weights-not-loaded"] * (not loads)


class Quiet(DefaultTrainer):
    def build_writers(self):
        return []


class OwnStep(Quiet):
    """As semi-supervised trainers do, it never calls `run_step`, and logs before backward."""

    def train(self):
        with EventStorage() as self.storage:
            try:
                self.before_train()
                for self.iter in range(3):
                    self.before_step()
                    self.step()
                    self.after_step()
            finally:
                self.after_train()

    def step(self):
        batch = next(self._trainer._data_loader_iter)
        if self.iter == self.spoilt_at:
            batch[0]["image"] = batch[0]["image"] * float("nan")
        losses = self.model(batch)
        self._write_metrics({**losses, "accuracy": float("nan")})
        self.optimizer.zero_grad()
        sum(losses.values()).backward()
        self.optimizer.step()

    def _write_metrics(self, metrics):
        self.storage.put_scalars(**{name: float(each) for name, each in metrics.items()})


def trainer_run(rank, shapes, kind, fault="", hook=None, overrides=()):
    install()
    trainer = kind(configure(rank, shapes, fault, overrides))
    trainer.spoilt_at = 1 if fault == "nan" and rank == 1 else None
    trainer.register_hooks([None if hook is None else GuardHook(**hook)])
    trainer.train()
    return type(trainer.model).__name__


def test_a_trainer_gets_the_hook_unless_it_has_one(ranks, shapes):
    ranks(trainer_run, shapes, Quiet, "classes", size=1).stopped_by("num-classes-too-small")
    job = ranks(trainer_run, shapes, Quiet, "xyxy", {"enabled": False})
    assert job.results == ["DistributedDataParallel"] * 2 and "d2-guard" not in job.output()


def test_a_crash_in_the_constructor_is_explained_and_stays_what_it_was(ranks, shapes):
    job = ranks(trainer_run, shapes, Quiet, "typo", size=1)
    assert "KeyError" in job.output() and "shape" in job.stopped_by("dataset-not-registered").message


def test_a_step_method_of_the_trainers_own_is_guarded(ranks, shapes):
    job = ranks(trainer_run, shapes, OwnStep)
    assert job.codes == [0, 0] and job.rules() == [] and "finished 3 steps on 2 ranks" in job.output()
    finding = ranks(trainer_run, shapes, OwnStep, "nan").stopped_by("training-diverged")
    assert (finding.rank, finding.iteration) == (1, 1)


class SetModel(torch.nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.predictor, self.criterion = unedited.SetPredictor(), unedited.SetCriterion()
        self.criterion.num_classes, self.merges = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, cfg.MODEL.MASK_ON

    def forward(self, batched_inputs):
        objects = [each["instances"] for each in batched_inputs]
        targets = [{"boxes": e.gt_boxes.tensor / 200, "labels": e.gt_classes * (not self.merges)} for e in objects]
        return self.criterion(self.predictor([each["image"][:, :64, :64] / 255 for each in batched_inputs]), targets)


def set_model_run(rank, shapes, merges):
    META_ARCH_REGISTRY.register(SetModel)
    overrides = {"MODEL.META_ARCHITECTURE": "SetModel", "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 2, "MODEL.MASK_ON": merges}
    return trainer_run(rank, shapes, Quiet, overrides=overrides)


def test_labels_are_judged_as_a_set_criterion_gets_them(ranks, shapes):
    finding = ranks(set_model_run, shapes, False, size=1).stopped_by("num-classes-too-small")
    assert "MODEL.SEM_SEG_HEAD.NUM_CLASSES to at least 3" in finding.fix and finding.examples[0]["file_name"]
    job = ranks(set_model_run, shapes, True, size=1)
    assert job.codes == [0] and not job.errors()
