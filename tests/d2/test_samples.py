"""Pixels that do not fit the model, and fields that it cannot use."""

from functools import cache

import pytest
import torch
from detectron2 import layers
from detectron2.data import DatasetMapper
from detectron2.data import detection_utils as utils
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import ImageList
from detectron2.utils.events import EventStorage
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d

from d2_ddp_guard import Guard, GuardError
from d2_ddp_guard.core import YACS
from d2_ddp_guard.engine.guard import session_of
from d2_ddp_guard.integrations.d2.loading import crashes
from d2_ddp_guard.integrations.d2.step.adapter import Detectron2Adapter
from testing import detectors as d2

FAMILIES = d2.FAMILIES | {
    "keypoints": {"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,)},
    "fast": {"MODEL.PROPOSAL_GENERATOR.NAME": "PrecomputedProposals"},
    "rotated": {
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
    },
}
FRACTIONS = {"MODEL.PIXEL_MEAN": [0.45] * 3, "MODEL.PIXEL_STD": [0.22] * 3}


@cache
def built(family):
    return build_model(d2.config(FAMILIES[family]))


@pytest.fixture
def sample(shapes):
    return DatasetMapper(d2.config(), True)(d2.shapes_records(shapes)[0])


def image(change):
    return lambda sample: sample.update(image=change(sample["image"]))


def field(name, change):
    return lambda sample: sample["instances"].set(name, change(sample["instances"].get(name)))


def explained(function, *arguments):
    with EventStorage(), pytest.raises(Exception) as crash:
        function(*arguments)
    return [f"{each.rule}: {each.message}; {each.fix}" for each in crashes.explain_step(crash.value, YACS)]


@pytest.mark.parametrize(
    ("family", "spoil", "words"),
    [
        ("rcnn", image(torch.Tensor.numpy), 'sample-invalid ndarray "image"'),
        ("rcnn", image(torch.Tensor.double), "sample-invalid float64"),
        ("rcnn", image(lambda pixels: pixels.permute(1, 2, 0)), "pixels-mismatch transpose"),
        ("rcnn", image(lambda pixels: torch.cat([pixels, pixels[:1]])), "pixels-mismatch MODEL.PIXEL_MEAN"),
        ("rcnn", lambda sample: sample.pop("instances"), 'sample-invalid "instances" is_train=True'),
        ("retinanet", lambda sample: sample.pop("instances"), 'sample-invalid "annotations"'),
        ("rcnn", field("gt_boxes", lambda boxes: boxes.tensor), "sample-invalid gt_boxes Boxes"),
        ("rcnn", field("gt_classes", torch.Tensor.float), "sample-invalid gt_classes int64"),
        ("rcnn", field("gt_masks", lambda masks: torch.ones(len(masks), 8, 8)), "sample-invalid gt_masks BitMasks"),
        ("keypoints", dict, "sample-invalid gt_keypoints use_keypoint"),
        ("panoptic", dict, "sample-invalid sem_seg_file_name"),
        ("panoptic", lambda sample: sample.update(sem_seg=torch.zeros(9, 9).long()), "sample-invalid (9, T.AugInput"),
        ("rotated", dict, "sample-invalid annotations_to_instances_rotated"),
        ("fast", dict, "sample-invalid MODEL.LOAD_PROPOSALS"),
    ],
)
def test_a_crash_on_a_field_names_it(sample, family, spoil, words):
    spoil(sample)
    (told,) = explained(built(family), [sample])
    assert [word for word in words.split() if word not in told] == []


def test_a_crash_in_a_mappers_helper_names_the_argument():
    objects = [{"bbox": [0, 0, 4, 4], "bbox_mode": 0, "category_id": 0, "segmentation": {"size": [8, 8]}}]
    assert 'mask_format="bitmask"' in explained(utils.annotations_to_instances, objects, (8, 8))[0]


@pytest.mark.parametrize("is_sound", [True, False])
def test_another_crash_is_not_put_down_to_the_sample(sample, is_sound):
    def fail(*_):
        raise ValueError("of the user's own")

    model = built("rcnn")
    hook = model.backbone.register_forward_pre_hook((lambda *_: (torch.ones(1, 5, 8, 8),)) if is_sound else fail)
    with hook:
        assert explained(model, [sample if is_sound else {"image": sample["image"]}]) == []


def trained(model, batch, adapter=None, steps=1, rate=1e-4):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with Guard() as guard, EventStorage():
        session_of(guard).attach(model, adapter)
        for _ in guard.steps(range(steps)):
            losses = model(*batch)
            optimizer.zero_grad()
            sum(losses.values()).backward()
            guard.after_backward(losses)
            optimizer.step()
    return [each.message for each in guard.findings if each.rule == "pixels-mismatch"]


@pytest.mark.parametrize(
    ("overrides", "change", "told"),
    [
        ({}, lambda pixels: pixels / 255, "in 0..1, but the model takes 0..255"),
        ({}, lambda pixels: (pixels - 110.0) / 57, "normalised twice"),
        (FRACTIONS, lambda pixels: pixels, "in 0..255, but the model takes 0..1"),
        (FRACTIONS, lambda pixels: pixels / 255, None),
        ({}, lambda pixels: pixels[:1] // 30, None),
        ({"MODEL.PIXEL_MEAN": [0.0] * 3, "MODEL.PIXEL_STD": [1.0] * 3}, lambda pixels: pixels, None),
    ],
)
def test_the_range_against_the_normalisation(sample, overrides, change, told):
    model = build_model(cfg := d2.config(overrides))
    found = trained(model, [[{**sample, "image": change(sample["image"])}]], Detectron2Adapter(model, cfg))
    assert [told in message for message in found] == ([True] if told else [])


def test_a_model_that_does_not_apply_its_mean_takes_any_pixels(sample):
    class Raw(GeneralizedRCNN):
        def preprocess_image(self, batch):
            return ImageList.from_tensors([each["image"] for each in batch], self.backbone.size_divisibility)

    model = Raw(cfg := d2.config())
    assert trained(model, [[{**sample, "image": sample["image"] / 255}]], Detectron2Adapter(model, cfg)) == []


@pytest.mark.parametrize(
    ("made_for", "std", "told"), [(57, 1, "unit variance"), (1, 57, "not divided"), (57, 57, None), (1, 1, None)]
)
def test_frozen_statistics_against_the_standard_deviation(sample, made_for, std, told):
    model = build_model(cfg := d2.config({"MODEL.BACKBONE.FREEZE_AT": 1, "MODEL.PIXEL_STD": [float(std)] * 3}))
    pixels, stem = torch.rand(1, 3, 64, 64) * 255, model.backbone.bottom_up.stem.conv1
    stem.norm = layers.FrozenBatchNorm2d(stem.out_channels)
    seen = torch.conv2d((pixels - model.pixel_mean) / made_for, stem.weight.detach())
    stem.norm.running_var, stem.norm.running_mean = torch.var_mean(seen, dim=(0, 2, 3))
    found = trained(
        model, [[{**sample, "image": torch.rand(sample["image"].shape) * 255}]], Detectron2Adapter(model, cfg)
    )
    assert [told in message for message in found] == ([True] if told else [])


def torchvision_run(change, **keywords):
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), FrozenBatchNorm2d(8))
    body.out_channels = 8
    model = RetinaNet(body, 2, 32, 32, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)))
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    targets = [{"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}]
    return trained(model, ([change(torch.rand(3, 32, 32))], targets), **keywords)


def test_a_torchvision_detector_in_a_plain_loop():
    assert torchvision_run(lambda pixels: pixels) == []
    assert torchvision_run(lambda pixels: pixels * 255) == ["the pixels are in 0..255, but the model takes 0..1"]
    assert torchvision_run(lambda pixels: (pixels - 0.45) / 0.22) == ["the pixels are normalised twice"]


def test_a_run_that_diverges_on_such_pixels_does_not_blame_the_rate():
    assert torchvision_run(lambda pixels: pixels, steps=12, rate=0.01) == []
    with pytest.raises(GuardError) as stop:
        torchvision_run(lambda pixels: pixels * 255, steps=12, rate=0.01)
    assert "because the pixels are in 0..255" in str(stop.value) and "learning rate" not in str(stop.value)
