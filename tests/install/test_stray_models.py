"""Under `install()`: a model that no optimizer holds, and one that is scored with no weights."""

import pytest
import torch
from detectron2.evaluation import inference_on_dataset
from detectron2.modeling import build_model
from torch import nn

from d2_ddp_guard import install
from testing import detectors


def train(rank, way):
    install(output_dir="out")
    earlier, model = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD(earlier.parameters(), 0.1)
    for _ in range(10):
        model.zero_grad()
        model(torch.randn(2, 4)).square().mean().backward()
        if way == "by hand":
            model.weight.data -= 0.1 * model.weight.grad
        if way != "saliency":
            optimizer.step()


@pytest.mark.parametrize("way", ["rebuilt", "by hand", "saliency"])
def test_an_optimizer_that_holds_an_earlier_model_is_named(ranks, way):
    job = ranks(train, way, size=1)
    assert job.codes == [0] and job.rules() == ["parameters-not-optimized"] * (way == "rebuilt"), job.outputs


def score(rank):
    install(output_dir="out")
    for weights, is_loaded in (("", False), ("loaded.pth", True), ("forgotten.pth", False)):
        model = build_model(detectors.config({"MODEL.WEIGHTS": weights}))
        if is_loaded:
            nn.init.normal_(model.backbone.bottom_up.stem.conv1.norm.weight)
        inference_on_dataset(model, [[{"image": torch.zeros(3, 32, 32)}]], None)


def test_only_a_model_that_lacks_the_weights_of_its_config_is_named_when_scored(ranks):
    job = ranks(score, size=1)
    (finding,) = job.findings()
    assert job.codes == [0] and finding.rule == "weights-not-loaded" and "forgotten.pth" in finding.message
