import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from d2_ddp_guard import GroundTruth, Guard, GuardError
from d2_ddp_guard.core.terminal import render
from d2_ddp_guard.engine.guard import session_of
from d2_ddp_guard.step.ground_truth import on_host
from d2_ddp_guard.step.plain.detectors import describe
from testing import loops

NAN = float("nan")
SOUND = [10.0, 10.0, 40.0, 50.0]
IMAGES = [torch.zeros(3, 96, 96)]


class Recorder(nn.Module):
    """A model that the guard does not know."""

    def __init__(self):
        super().__init__()
        self.weight, self.calls = nn.Parameter(torch.ones(())), []

    def forward(self, *arguments, **keywords):
        self.calls.append((arguments, keywords))
        return {"loss": self.weight.square()}


def run(model, batches, **options):
    """The findings, those of a stop included."""
    guard = Guard(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    try:
        with guard:
            for batch in guard.steps(batches):
                losses = model(**batch) if isinstance(batch, dict) else model(*batch)
                optimizer.zero_grad()
                sum(losses.values()).backward()
                guard.after_backward(losses)
                optimizer.step()
    except GuardError as stop:
        return [*(each for each in guard.findings if each.severity != "error"), *stop.findings]
    return guard.findings


def verdicts(findings):
    return [f"{finding.severity} {finding.rule}" for finding in findings]


def batch(*boxes, labels=None, **more):
    labels = torch.tensor(labels or [1] * len(boxes), dtype=torch.int64)
    return IMAGES, [{"boxes": torch.tensor(boxes).reshape(-1, 4), "labels": labels, **more}]


def detector(family="rcnn"):
    from torchvision.models.detection import FCOS, RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
    from torchvision.models.detection.ssd import SSD

    torch.manual_seed(0)
    if family == "rcnn":
        return loops.example().build_detector(4)
    backbone = loops.example().build_backbone()
    if family == "ssd":
        backbone.out_channels = [32]
        return SSD(backbone, DefaultBoxGenerator([[2]]), (96, 96), 4)
    anchors = AnchorGenerator(((8 if family == "fcos" else 32,),), ((1.0,),))
    return {"retinanet": RetinaNet, "fcos": FCOS}[family](backbone, 4, 96, 96, anchor_generator=anchors)


def test_a_sound_run_is_the_same_bit_for_bit():
    batches = [*loops.torchvision_batches(), batch()]
    guarded = detector()
    assert run(guarded, batches) == []
    state, stock = torch.get_rng_state(), detector()
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.001)
    for each in batches:
        optimizer.zero_grad()
        sum(stock(*each).values()).backward()
        optimizer.step()
    assert loops.weights(guarded) == loops.weights(stock) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("family", "label", "expected"),
    [
        *((family, 4, ["error num-classes-too-small"]) for family in ("rcnn", "ssd", "retinanet", "fcos")),
        *((family, 3, []) for family in ("rcnn", "ssd", "retinanet", "fcos")),
        ("rcnn", 0, ["warning category-invalid"]),
        ("retinanet", 0, []),
        ("rcnn", -1, []),
        ("retinanet", -1, ["error category-invalid"]),
    ],
)
def test_labels_against_the_count_in_a_torchvision_model(family, label, expected):
    findings = run(detector(family), [batch(SOUND, [50, 50, 80, 80], labels=[1, label])])
    assert verdicts(findings) == expected
    assert "detectron2" not in render(findings) and "category_id" not in render(findings)


def test_label_0_alone_is_an_error_but_not_as_a_placeholder():
    assert verdicts(run(detector(), [batch(*[SOUND] * 50, labels=[0] * 50)])) == ["error category-invalid"]
    assert run(detector(), [batch([0.0, 0, 1, 1], labels=[0]), batch([0.0, 0, 96, 96], labels=[0])]) == []


def test_a_forward_of_the_users_may_renumber_labels():
    class Renumbers(type(detector())):
        def forward(self, images, targets):
            return super().forward(images, targets)

    model = detector()
    assert describe(model, None).head.count == 4
    model.__class__ = Renumbers
    assert describe(model, None).head is None


def test_xywh_boxes_are_one_cause():
    (finding,) = run(detector(), loops.torchvision_batches(xywh=True))
    assert (finding.rule, finding.iteration) == ("bbox-mode-mismatch", 0)
    assert 'box_convert(boxes, "xywh", "xyxy")' in finding.fix


def test_the_format_is_judged_on_the_first_batches_together():
    findings = run(detector(), [batch([60.0, 50, 20, 20 + step]) for step in range(5)])
    assert (findings[-1].rule, findings[-1].iteration) == ("bbox-mode-mismatch", 2)


def test_fractions_are_wrong_for_torchvision_and_right_for_detr():
    fractions = batch([0.5, 0.5, 0.2, 0.2], [0.1, 0.2, 0.3, 0.4], [0.7, 0.6, 0.1, 0.3], labels=[1, 2, 2])
    assert verdicts(run(detector(), [fractions])) == ["error bbox-normalized"]
    assert run(Recorder(), [fractions], num_classes=3) == []


def test_an_unknown_model_keeps_boxes_that_look_like_another_format():
    model, batches = Recorder(), loops.torchvision_batches(xywh=True)
    assert verdicts(run(model, batches, num_classes=4)) == ["warning bbox-mode-mismatch"]
    assert all(arguments[1] is targets for (arguments, _), (_, targets) in zip(model.calls, batches, strict=True))


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([30, 30, 30, 60], ["warning box-degenerate"]),
        ([NAN, 30, 50, 60], ["warning box-not-finite"]),
        ([30, 30, 120, 60], ["warning box-outside-image"]),
        ([-0.5, 30, 96.5, 60], []),
        ([30, 30, 30.01, 60], []),
    ],
)
def test_a_bad_box_is_reported_and_torchvision_trains_on(box, expected):
    assert verdicts(run(detector(), [batch(SOUND, box)])) == expected


def recording(model):
    """Notes the calls of a detector that the guard knows, as they come from the guard."""
    model.calls = []
    model.register_forward_pre_hook(lambda _, *call: model.calls.append(call), with_kwargs=True)
    return model


def test_dropping_cuts_the_known_fields_of_the_object_and_no_other():
    model, masks = recording(detector()), torch.arange(3).reshape(3, 1, 1)
    of_the_image = {"img_shape": torch.tensor([96, 96, 3]), "means": [1, 2, 3]}
    images, targets = batch([NAN, 0, 9, 9], SOUND, SOUND, labels=[1, 2, 3], masks=masks, **of_the_image)
    run(model, [{"images": images, "targets": tuple(targets)}])
    (got,) = model.calls[0][1]["targets"]
    assert [got[key].tolist() for key in ("boxes", "labels", "masks")] == [[SOUND] * 2, [2, 3], [[[1]], [[2]]]]
    assert all(got[key] is value for key, value in of_the_image.items()) and len(targets[0]["boxes"]) == 3


def with_a_head_of_its_own():
    class Head(type(detector("retinanet").head)):
        def forward(self, features):
            return super().forward(features)

        def compute_loss(self, targets, outputs, *_):
            return {"loss": outputs["cls_logits"].mean()}

    model = recording(detector("retinanet"))
    model.head.__class__ = Head
    return model


@pytest.mark.parametrize("build", [Recorder, with_a_head_of_its_own])
def test_code_that_the_guard_does_not_know_gets_every_object(build):
    model, batches = build(), [batch(SOUND), batch(SOUND, [NAN] * 4)]
    assert verdicts(run(model, batches, num_classes=4)) == ["warning box-not-finite"]
    assert model.calls[1][0][1] is batches[1][1]


def test_on_bad_sample_and_the_budget():
    batches = [batch(SOUND), *[batch(*[SOUND] * 21, labels=[1] + [9] * 20)] * 3]
    last = run(detector(), batches)[-1]
    assert (last.severity, last.iteration) == ("error", 3) and "past its budget" in last.evidence[-1]
    (stop,) = run(detector(), batches, on_bad_sample="stop")
    assert (stop.severity, stop.iteration) == ("error", 1)
    model = recording(detector())
    assert run(model, batches, ignore=["num-classes-too-small"]) == []
    assert model.calls[1][0][1] is batches[1][1]


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        (torch.zeros(2, 4), torch.zeros(2)),
        ([], {}, None, "text"),
        ([{"boxes": "many", "labels": None}],),
        ([{"boxes": torch.full((2, 9), NAN), "labels": torch.zeros(2)}],),
        ([{"image": IMAGES[0]}], [torch.zeros(3, 4)]),
        ([loops.BoxList(torch.zeros(1, 4), (9, 9), objectness=torch.ones(1))],),
    ],
)
def test_silent_where_the_arguments_are_not_targets(arguments):
    assert run(Recorder(), [arguments]) == []


def test_says_what_it_could_not_check():
    (no_targets,) = run(Recorder(), [(torch.zeros(2),)] * 2, num_classes=3)
    (no_count,) = run(Recorder(), [batch(SOUND)] * 2)
    assert "ground_truth=" in no_targets.fix and "num_classes=" in no_count.fix
    assert verdicts([no_targets, no_count]) == ["note not-checked"] * 2


def test_padding_for_an_unknown_model_is_no_object():
    assert run(Recorder(), [batch(SOUND, [0] * 4, [-1] * 4, labels=[1, 0, -100])], num_classes=3) == []


class BenchmarkRCNN(Recorder):
    """The guard knows maskrcnn-benchmark's model by the module that defines its forward."""

    def forward(self, *arguments):
        return super().forward(*arguments)

    forward.__module__ = "maskrcnn_benchmark.modeling.detector.generalized_rcnn"


def boxlists(*boxes, mode="xyxy", labels=None):
    labels = torch.tensor(labels or [1] * len(boxes))
    return None, [loops.BoxList(torch.tensor(boxes), (100, 50), mode, labels=labels)]


@pytest.mark.parametrize(
    ("box", "mode", "expected", "left"),
    [
        ([20.0, 20, 20, 20], "xyxy", [], 2),  # one pixel
        ([0.0, 0, 99, 49], "xyxy", [], 2),
        ([0.0, 0, 100, 50], "xyxy", [], 2),
        ([0.0, 0, 49, 99], "xyxy", ["warning box-outside-image"], 2),
        ([20.0, 20, 19, 30], "xyxy", ["warning box-degenerate"], 1),
        ([60.0, 30, 10, 10], "xywh", [], 2),
        ([60.0, 30, 0, 10], "xywh", ["warning box-degenerate"], 1),
    ],
)
def test_boxlists_count_both_end_pixels(box, mode, expected, left):
    model = BenchmarkRCNN()
    findings = run(model, [boxlists([1.0, 1, 9, 9], box, mode=mode)], num_classes=2)
    assert verdicts(findings) == expected and len(model.calls[0][0][1][0].get_field("labels")) == left
    assert all(finding.examples[0]["bbox"] == box for finding in findings)


def test_a_boxlist_keeps_its_last_object_so_the_run_stops():
    findings = run(BenchmarkRCNN(), [boxlists(SOUND), boxlists(SOUND, labels=[5])], num_classes=2)
    assert verdicts(findings) == ["error num-classes-too-small"]


def test_xywh_boxes_in_an_xyxy_boxlist():
    findings = run(Recorder(), [boxlists([60.0, 30, 10, 10], [70, 20, 20, 9], [40, 35, 8, 8])], num_classes=2)
    assert verdicts(findings) == ["error bbox-mode-mismatch"]


CAR = [-20.0, 5, -1, 4, 2, 1.5, -3, NAN, NAN]


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        (GroundTruth([CAR], [2], "3d"), []),
        (GroundTruth([CAR, [0] * 9], [2, 7], "3d", ignored=[False, True]), []),
        (GroundTruth([CAR], [3], "3d"), ["error num-classes-too-small"]),
        (GroundTruth([CAR], [0.5], "3d"), ["error category-invalid"]),
        (GroundTruth([[1, 1, 1, 4, 2, 0, 0]], [0], "3d"), ["warning box-degenerate"]),
        (GroundTruth([[1, 1, 1, 4, 2, 1, NAN]], [0], "3d"), ["warning box-not-finite"]),
        (GroundTruth([], [], "3d"), []),
        (GroundTruth([[0.5, 0.5, 0.2, 0.2]] * 3, None, "cxcywh", (1, 1)), []),
        (GroundTruth([[0.5, 0.5, -0.2, 0.2]], None, "cxcywh"), ["warning box-degenerate"]),
        (GroundTruth([[2, 2, 30, 10, -45]], [0], "cxcywha", (50, 50)), []),
        (GroundTruth(np.array([[60, 60, 90, 90]] * 3), None, "xywh", (96, 96)), ["error bbox-mode-mismatch"]),
    ],
)
def test_the_users_function(truth, expected):
    assert verdicts(run(Recorder(), [(1,)], num_classes=3, ground_truth=lambda _: [truth])) == expected


def test_a_box_that_cannot_be_dropped_stops_the_run_if_asked():
    flat = GroundTruth([[1, 1, 1, 4, 2, 0, 0]], box_format="3d", image_id="scene-7")
    (finding,) = run(Recorder(), [()], ground_truth=lambda: [flat], on_bad_sample="stop")
    assert finding.severity == "error" and "image scene-7, object 0: its box is [1, 1, 1, 4, 2, 0, 0]" in render(
        [finding]
    )


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: [{"boxes": []}], "a dict in place of a GroundTruth"),
        (lambda: [GroundTruth([CAR])], "need the shape (objects, 4)"),
        (lambda: [GroundTruth([SOUND], [1, 2])], "labels has 2 values for 1 boxes"),
        (lambda: [GroundTruth([SOUND], box_format="XYXY")], "it takes 'xyxy'"),
    ],
)
def test_a_function_that_fails_is_reported_once_and_training_goes_on(function, said):
    model = Recorder()
    (finding,) = run(model, [()] * 2, ground_truth=function)
    assert (finding.rule, finding.severity, len(model.calls)) == ("not-checked", "warning", 2)
    assert said in finding.message


def test_the_step_s_ground_truth_stays_with_the_guard():
    model = Recorder()
    with Guard(model, num_classes=3) as guard:
        for images, targets in guard.steps([batch(SOUND, image_id=torch.tensor([2**40 + 1]))]):
            model(images, targets)
            with torch.no_grad():
                model(images, copy.deepcopy(targets))
            targets[0]["boxes"] *= 2
            (truth,) = guard.truths
            assert truth.corners.tolist() == [SOUND] and truth.image.shape == (3, 96, 96)
            assert (guard.images, session_of(guard).step.pixels) == (
                [{"file_name": None, "image_id": 2**40 + 1}],
                96 * 96,
            )


class HostCopies(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.count += getattr(function, "__name__", "") in ("cpu", "item", "tolist", "__array__", "__bool__", "__int__")
        return function(*arguments, **(keywords or {}))


NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def test_a_batch_comes_to_the_host_in_one_copy(device):
    images, targets = loops.torchvision_batches()[0]
    targets = [{key: value.to(device) for key, value in each.items()} for each in targets]
    with Guard(detector()) as guard, HostCopies() as copies:
        assert session_of(guard).screen(images, targets).arguments[1] is targets
    assert copies.count == 1
    (truth,) = on_host([GroundTruth(targets[0]["boxes"].bfloat16())])
    assert truth.boxes.tolist() == targets[0]["boxes"].tolist()
