"""`install()` in loops that say nothing to the guard."""

import copy
import gc
import importlib
import io
import pathlib
import pickle
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.jit._script import script  # newer torch has no public name for it
from torch.jit._trace import trace
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from d2_ddp_guard import Guard, GuardedDDP, install
from testing import loops, unedited


def installed(rank, function, *arguments, **settings):
    install(output_dir="out", **settings)
    install()
    return function(rank, *arguments)


def said(job):
    return [line.removeprefix("d2-guard: ") for line in job.output().splitlines() if line.startswith("d2-guard: ")]


@pytest.mark.parametrize(("train", "size"), [(unedited.train_detector, 1), (unedited.train_set_predictor, 2)])
def test_a_healthy_loop_gives_stocks_weights_and_says_what_is_guarded(ranks, train, size):
    job = ranks(installed, train, size=size)
    assert job.results == ranks(train, size=size).results and job.rules() == []
    opening, left, closing = said(job)
    assert opening.startswith("guarding ") and "each batch's augmented boxes and labels" in opening
    assert ("unused parameters" in opening) == (size > 1)
    assert left.startswith("not checked: the dataset as a whole")
    assert closing.startswith("finished 4 steps") and closing.endswith(
        "no warning; not checked: the dataset as a whole, the box format before augmentation"
    )


def test_an_unused_layer_is_named_and_trained_through(ranks):
    assert ranks(unedited.train_set_predictor, "unused").crashed_with("Expected to have finished reduction")
    job = ranks(installed, unedited.train_set_predictor, "unused")
    assert job.results[0] == job.results[1] and job.finding("unused-parameters").examples[0]["module"] == "spare"


WITH_A_MASK_TOKEN = """
import torch

class Embeddings(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(2, 2))
        self.mask_token = torch.nn.Parameter(torch.zeros(2))
"""


def with_a_mask_token(rank, folder, expects_it):
    home = pathlib.Path(str(rank), folder)
    home.mkdir(parents=True)
    (home / "vit.py").write_text(WITH_A_MASK_TOKEN)
    sys.path.append(str(home.absolute()))
    model = DistributedDataParallel(importlib.import_module("vit").Embeddings(), find_unused_parameters=expects_it)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("folder", "expects_it", "severity"),
    [("site-packages", True, "note"), ("site-packages", False, "warning"), ("mine", True, "warning")],
)
def test_a_librarys_spare_parameter_is_a_note_if_the_script_expects_it(ranks, folder, expects_it, severity):
    assert ranks(installed, with_a_mask_token, folder, expects_it).finding("unused-parameters").severity == severity


@pytest.mark.parametrize("size", [2, 1])
def test_nan_pixels_are_named_although_the_matcher_raises_first(ranks, size):
    job = ranks(installed, as_rank_1 if size == 1 else unedited.train_set_predictor, "nan", size=size)
    finding = job.stopped_by("loss-not-finite")
    assert (finding.rank, finding.iteration, "pixels" in finding.message) == (size - 1, 2, True)
    assert "invalid numeric entries" in finding.evidence[0] and [e["image_id"] for e in finding.examples] == [105]


def test_recovery_is_offered_for_a_bad_batch(ranks):
    assert '"recover"' in ranks(installed, whole_batches, "nan", size=1).stopped_by("loss-not-finite").fix


def as_rank_1(rank, fault):
    return unedited.train_set_predictor(1, fault)


def diverging(rank):
    model = unedited.SetPredictor()
    model.head.register_forward_hook(lambda _, __, output: output.sqrt())
    unedited.train(model, unedited.loader(fractions=True), unedited.SetCriterion())


def test_nan_predictions_in_a_matcher_are_traced(ranks):
    finding = ranks(installed, diverging, size=1).stopped_by("training-diverged")
    assert "matcher()" in finding.message and "sqrt" in " ".join(finding.evidence)


def with_a_label_past_an_unknown_head(rank):
    batches = [(images, targets) for images, targets, _ in loops.boxlist_batches()]
    batches[1][1][1].get_field("labels")[0] = 7
    unedited.train(loops.BoxListDetector(), batches)


def test_a_label_that_the_loss_refuses_is_named(ranks):
    finding = ranks(installed, with_a_label_past_an_unknown_head, size=1).stopped_by("num-classes-too-small")
    assert (finding.iteration, finding.examples[0]["label"]) == (1, 7) and "at least 8 classes" in finding.fix


def with_a_typo(rank):
    model = unedited.SetPredictor()
    unedited.train(model, unedited.loader("nan", 1, fractions=True), lambda outputs, _: outputs["boxes"])


def test_an_exception_that_the_batch_does_not_explain_stays_the_scripts_own(ranks):
    job = ranks(installed, with_a_typo, size=1)
    assert job.codes == [1] and "KeyError: 'boxes'" in job.output() and job.rules() == ["rank-failed"]
    assert not job.finding("rank-failed").replay  # it arose outside the model, so a replay would pass


@pytest.mark.parametrize(
    ("fault", "rule", "told"),
    [
        ("label", "num-classes-too-small", "num_classes"),
        ("pixels", "bbox-mode-mismatch", "divide it by"),
        ("xyxy", "bbox-mode-mismatch", '"xyxy", "cxcywh"'),
        ("xywh", "bbox-mode-mismatch", '"xywh", "cxcywh"'),
    ],
)
def test_targets_are_found_at_the_criterion(ranks, fault, rule, told):
    assert as_rank_1(0, fault), "stock trains on them"
    job = ranks(installed, many_as_rank_1, fault, size=1)
    # A criterion of the user's may convert the boxes, so their format stops nothing.
    assert told in job.finding(rule).fix and job.codes == [int(fault == "label")]


def many_as_rank_1(rank, fault):
    return unedited.train_set_predictor(1, fault, count=64)


def test_centred_fractions_stay_quiet(ranks):
    assert ranks(installed, many_as_rank_1, "", size=1).rules() == []


class TakesTheBatch(torch.nn.Module):
    def __init__(self, convert=False):
        super().__init__()
        self.detector, self.convert = unedited.detector(), convert

    def forward(self, batch, _):
        images, targets = batch
        if self.convert:
            targets = [{**each, "boxes": unedited.box_convert(each["boxes"], "xywh", "xyxy")} for each in targets]
        return self.detector(images, targets)


def whole_batches(rank, fault, convert=False):
    return unedited.train(TakesTheBatch(convert), ((batch, None) for batch in unedited.loader(fault, 1)))


def test_targets_are_judged_where_the_detector_gets_them(ranks):
    assert ranks(installed, whole_batches, "xywh", True, size=1).rules() == []
    ranks(installed, whole_batches, "xywh", size=1).stopped_by("bbox-mode-mismatch")


def test_a_batch_of_images_and_targets_is_split_by_image(ranks):
    finding = ranks(installed, whole_batches, "nan", size=1).stopped_by("loss-not-finite")
    assert [each["image_id"] for each in finding.examples] == [105]


def unchanged_model(rank):
    model = unedited.wrapped(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(2, 2)).sum().backward()
        optimizer.step()
    inner, file = getattr(model, "module", model), io.BytesIO()
    script(inner)
    torch.save(model, file)
    twin = copy.deepcopy(inner)
    twin[0].weight.data.zero_(), twin[0].bias.data.zero_()
    replica = inner._replicate_for_data_parallel()
    replica._modules = twin._modules
    assert not twin(torch.ones(1, 2)).any() and not replica(torch.ones(1, 2)).any()
    return type(model).__name__, b"d2_ddp_guard" in file.getvalue() + pickle.dumps(inner), type(model).__module__


@pytest.mark.parametrize("size", [1, 2])
def test_the_model_keeps_its_class_and_its_copies_hold_nothing_of_ours(ranks, size):
    job = ranks(installed, unchanged_model, size=size)
    assert job.results == ranks(unchanged_model, size=size).results
    assert "boxes and labels (no module got targets" in said(job)[1]


def with_its_own_guard(rank, wrapper):
    model = wrapper(unedited.with_fault(unedited.SetPredictor(), "unused"))
    guard = Guard(model, output_dir="out", ignore=["unused-parameters"])
    return unedited.train(model, guard.steps(unedited.loader("", rank, fractions=True)), unedited.SetCriterion())


@pytest.mark.parametrize("wrapper", [DistributedDataParallel, GuardedDDP])
def test_an_explicit_guard_wins(ranks, wrapper):
    job = ranks(installed, with_its_own_guard, wrapper)
    assert job.results[0] == job.results[1] and job.rules() == [] and len(said(job)) == 3


def with_wrong_device_ids(rank):
    DistributedDataParallel(torch.nn.Linear(2, 2), device_ids=[rank])


def test_device_ids_that_do_not_fit_are_explained_in_the_constructor(ranks):
    ranks(installed, with_wrong_device_ids).stopped_by("device-mismatch")


class Sleepy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(60 * (index == 2 and (not dist.is_initialized() or dist.get_rank() == 1)))
        return torch.randn(2)


def waiting(rank, *, in_loader):
    model = unedited.wrapped(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for index, batch in enumerate(DataLoader(Sleepy() if in_loader else torch.randn(2, 2))):
        optimizer.zero_grad()
        loss = model(batch).sum()
        time.sleep(2.5 * index * (not in_loader))  # as a person at a notebook would
        loss.backward()
        optimizer.step()


def waiting_installed(rank, in_loader):
    install(output_dir="out", report_after=0.5, abort_after=1)
    waiting(rank, in_loader=in_loader)


def test_a_stall_in_the_loader_is_named_and_the_scripts_own_pause_is_not(ranks):
    job = ranks(waiting_installed, True)
    assert job.errors()[0].rank == 1 and "data loading" in job.stopped_by("rank-stalled").message
    job = ranks(waiting_installed, False, size=1)
    assert job.codes == [0] and job.rules() == []


def exiting_on_nan(rank):
    """As DETR's and torchvision's reference loops do, with no exception to explain."""
    model = unedited.wrapped(loops.CenterHead())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for index, example in enumerate(loops.scenes(rank)):
        example["voxels"][1] *= float("nan") if (rank, index) == (1, 1) else 1
        loss = sum(model(example)["loss"])
        dist.all_reduce(total := loss.detach().clone())
        if not total.isfinite():
            sys.exit(3)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_loop_that_exits_on_a_bad_loss_keeps_its_status_and_gets_the_cause(ranks):
    job = ranks(installed, exiting_on_nan)
    [finding] = job.errors(1)
    assert job.codes == [3, 3] and (finding.rule, finding.rank, finding.iteration) == ("loss-not-finite", 1, 1)
    assert "error[loss-not-finite]" in job.output(1)


def scaled(rank):
    model = unedited.SetPredictor()
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.01), unedited.SetCriterion()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**110, growth_factor=64.0, growth_interval=1)
    for images, targets in unedited.loader(count=16, fractions=True):
        optimizer.zero_grad()
        outputs = model(images)
        scaler.scale(sum(criterion.forward(outputs, targets).values())).backward()
        scaler.step(optimizer)
        scaler.update()
    return loops.weights(model), scaler.get_scale()


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has no scaler for the CPU")
def test_a_scalers_overflow_is_no_fault(ranks):
    job = ranks(installed, scaled, size=1)
    assert job.results == ranks(scaled, size=1).results and job.rules() == []
    assert job.results[0][1] < 2.0**128, "it did overflow"


def compiled(rank, order):
    model = unedited.with_fault(unedited.SetPredictor(), "")
    steps = {"wrap": unedited.wrapped, "compile": lambda each: torch.compile(each, backend="eager")}
    for step in order:
        model = steps[step](model)
    return list(unedited.train(model, unedited.loader("", rank, fractions=True), unedited.SetCriterion()).values())


@pytest.mark.slow
@pytest.mark.parametrize("order", [["compile"], ["wrap", "compile"], ["compile", "wrap"]])
def test_a_compiled_model_is_guarded(ranks, order):
    job = ranks(installed, compiled, order, size=len(order))
    assert job.results == ranks(compiled, order, size=len(order)).results and job.rules() == []
    assert "boxes and labels" in said(job)[0] and said(job)[-1].startswith("finished 4 steps")


def fit(model, steps=4, loss_of=lambda output, step: output.square().mean(), optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model(torch.randn(1, 2)), step).backward()
        optimizer.step()
    return optimizer


def ordinary_things(rank):
    traced, model = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = fit(traced, 1)
    trace(traced.eval(), torch.ones(1, 2))
    optimizer = fit(model, 2)
    gone = weakref.ref(model)
    gc.disable()
    del model, optimizer
    assert gone() is None
    kept = fit(torch.nn.Linear(2, 2)), fit(torch.nn.Linear(2, 2), 8, lambda output, _: output.square().mean() + 1e4)
    fit(torch.nn.Linear(2, 1), 10, lambda output, _: (output.sum() - 9e3).abs())  # its one output is no loss
    fit(script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2).eval())))
    return len(kept)


def test_tracing_deleting_and_training_one_model_after_another(ranks):
    job = ranks(installed, ordinary_things, size=1)
    assert job.results == [2] and not {*job.rules()} - {"update-ineffective"}
    counts = [int(line.split()[1]) for line in said(job) if line.startswith("finished")]
    assert sorted(counts) == [1, 2, 4, 4, 8, 10]


def all_ignored(rank):
    labels = [torch.tensor([-100 if step == 2 else 0]) for step in range(4)]
    fit(torch.nn.Linear(2, 2), 4, lambda output, step: torch.nn.functional.cross_entropy(output, labels[step]))


def test_a_nan_loss_with_sound_gradients_is_a_warning(ranks):
    job = ranks(installed, all_ignored, size=1)
    assert job.codes == [0] and "gradients are finite" in job.finding("loss-not-finite").evidence[-1]


def gan(rank):
    maker, critic = torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.Linear(2, 2))
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (maker, critic)]
    for step in range(6):
        real = torch.randn(3, 2) * (float("nan") if step == 5 else 1)
        for optimizer, made in zip(optimizers, (lambda: maker(torch.randn(3, 2)), lambda x=real: x), strict=True):
            optimizer.zero_grad()
            critic(made()).mean().backward()
            optimizer.step()


def test_each_optimizers_model_is_guarded(ranks):
    job = ranks(installed, gan, size=1)
    assert job.codes == [1] and job.errors()[0].rule == "loss-not-finite"
    assert [line.split()[1] for line in said(job) if line.startswith("guarding")] == ["Linear", "Sequential"]


def compiled_in_place(rank):
    model = torch.nn.Linear(2, 2)
    model.compile(backend="eager")
    fit(model)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.nn.Module, "compile"), reason="this torch has no Module.compile")
def test_a_model_whose_calls_cannot_be_seen_is_said_to_be_unguarded(ranks):
    assert said(ranks(installed, compiled_in_place, size=1))[0].startswith("this training is not guarded")


def folds(rank):
    for _ in range(3):
        dist.init_process_group("gloo")
        fit(DistributedDataParallel(torch.nn.Linear(2, 2)), 2)
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.3)


def test_the_process_group_may_be_destroyed_and_made_again(ranks):
    job = ranks(installed, folds, joined=False)
    assert job.codes == [0, 0] and job.rules() == []


def uneven(rank):
    torch.manual_seed(rank)
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    with model.join():
        fit(model, 2 + 3 * rank)
    return loops.weights(model)


def test_join_gives_stocks_weights(ranks):
    job = ranks(installed, uneven)
    assert job.results == ranks(uneven).results and not job.errors()


def get_targets_from(rank, first):
    class Net(torch.nn.Conv2d):
        def forward(self, images, targets=None):
            return {"loss": super().forward(images).square().mean()}

    optimizer = torch.optim.SGD((model := Net(3, 2, 3)).parameters(), 0.01)
    targets = [{"boxes": torch.tensor([[1.0, 1, 6, 6]]), "labels": torch.tensor([1])}]
    for step in range(8):
        optimizer.zero_grad()
        model(torch.rand(1, 3, 8, 8), *[targets] * (step >= first))["loss"].backward()
        optimizer.step()


@pytest.mark.parametrize(("first", "is_unchecked"), [(5, False), (8, True)])
def test_the_summary_knows_of_targets_that_come_late(ranks, first, is_unchecked):
    summary = said(ranks(installed, get_targets_from, first, size=1))[-1]
    assert summary.startswith("finished 8 steps") and ("boxes and labels" in summary) == is_unchecked
