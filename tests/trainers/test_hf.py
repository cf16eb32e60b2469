"""The real Hugging Face `Trainer` and accelerate, on a DETR with no pretrained weights."""

import os
import sys

import pytest
import torch

sys.modules["datasets"] = None  # or the repository's own folder would be taken for that library
pytest.importorskip("transformers")

from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig, Trainer, TrainingArguments

from d2_ddp_guard import install
from d2_ddp_guard.hf import GuardCallback
from testing import loops, own_checks, unedited
from testing.commands import Command
from testing.jobs import free_port, headlines

pytestmark = pytest.mark.trainers


def detr(fault):
    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = DetrConfig(backbone_config=backbone, num_labels=unedited.CLASSES, num_queries=6, **sizes)
    return unedited.with_fault(DetrForObjectDetection(config), fault)


def train(rank, way, fault="", size=2, **options):
    if way == "install":
        install(checks=options.get("checks", ()))
    if size > 1:
        os.environ.update(LOCAL_RANK=str(rank))
    else:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    return loops.weights(train_detr(way, fault, use_cpu=True, ddp_backend="gloo" if size > 1 else None, **options))


def train_detr(way, fault="", images=16, checks=(), **options):
    pairs = unedited.samples(fault, 1, images, fractions=True)

    def collate(rows):
        labels = [{"boxes": t["boxes"], "class_labels": t["labels"], "image_id": t["image_id"]} for _, t in rows]
        return {"pixel_values": torch.stack([image for image, _ in rows]), "labels": labels}

    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        num_train_epochs=1,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        **options,
    )
    model, callbacks = detr(fault), [GuardCallback(checks=checks)] * (way == "callback")
    Trainer(model, arguments, collate, pairs, pairs[:2], callbacks=callbacks).train()
    return model


@pytest.fixture
def trains(ranks):
    return lambda way, fault="", size=2, **options: ranks(
        train, way, fault, size, size=size, joined=False, leave_together=False, **options
    )


@pytest.mark.parametrize(
    ("way", "size", "options"),
    [
        ("callback", 2, {"gradient_accumulation_steps": 2, "save_steps": 1}),
        ("install", 1, {"eval_strategy": "steps", "eval_steps": 3, "prediction_loss_only": True, "bf16": True}),
    ],
)
def test_a_healthy_run_gives_stocks_weights(trains, way, size, options):
    job = trains(way, "", size, **options)
    assert job.results == trains("stock", "", size, **options).results and job.rules() == []
    assert "guarding DetrForObjectDetection" in job.output() and "boxes and labels, losses" in job.output()


def test_an_unused_layer_is_named_and_trained_through(trains):
    assert trains("stock", "unused").crashed_with("Expected to have finished reduction")
    job = trains("install", "unused")
    assert job.results[0] == job.results[1] and "spare" in job.finding("unused-parameters").message


def test_nan_pixels_are_named_although_the_matcher_raises(trains):
    finding = trains("install", "nan").stopped_by("loss-not-finite")
    assert "pixels" in finding.message and [each["image_id"] for each in finding.examples] == [105]


@pytest.mark.parametrize(("fault", "rule"), [("label", "num-classes-too-small"), ("pixels", "bbox-mode-mismatch")])
def test_class_labels_and_centred_boxes_are_read(trains, fault, rule):
    assert trains("stock", fault, 1).codes == [0]
    trains("callback", fault, 1).stopped_by(rule)


SCRIPT = """
import torch
from accelerate import Accelerator
from testing import unedited

accelerator, model, criterion = Accelerator(cpu=True), unedited.SetPredictor(), unedited.SetCriterion()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
for images, targets in unedited.loader("nan", accelerator.process_index, fractions=True):
    optimizer.zero_grad()
    accelerator.backward(sum(criterion(model(images), targets).values()))
    optimizer.step()
"""


def test_accelerate_launch(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", free_port()]
    command = Command(tmp_path, "-m", "d2_ddp_guard", "run", "--", sys.executable, "-m", *launch, "train.py")
    last = "\n".join(command.output.splitlines()[-25:]) if command.finish() else ""
    assert headlines(last) == ["loss-not-finite"] and "rank 1, iteration 2" in last, command.output


@pytest.mark.parametrize("way", ["callback", "install"])
def test_a_check_of_the_users_own(trains, way):
    job = trains(way, size=1, checks=[own_checks.Impatient()])
    assert job.codes == [1] and [each.rule for each in job.errors()] == ["third-step"], job.outputs
