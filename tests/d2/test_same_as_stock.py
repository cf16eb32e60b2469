"""On a healthy run, guard on equals guard off, bit for bit."""

import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.engine import HookBase, SimpleTrainer
from detectron2.modeling import build_model
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import GuardedDDP, GuardHook
from testing import detectors as d2
from testing.jobs import headlines

WORKERS = {"DATALOADER.NUM_WORKERS": 2}
UNGROUPED = {"DATALOADER.ASPECT_RATIO_GROUPING": False}


def train(rank, shapes, way, overrides=None, mapper=None):
    d2.register(d2.shapes_records(shapes))
    return d2.finish(d2.build(way, overrides, mapper=mapper))


def assert_no_harm(ranks, function, *arguments, ways=("hook",), size=1, notes=(), **keywords):
    stock = ranks(function, arguments[0], "stock", *arguments[1:], size=size, **keywords).results
    for way in ways:
        job = ranks(function, arguments[0], way, *arguments[1:], size=size, **keywords)
        for rank in range(size):
            d2.assert_identical(job.results[rank], stock[rank])
            assert job.rules(rank) == list(notes), job.outputs


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("overrides", [{}, WORKERS, UNGROUPED, WORKERS | UNGROUPED], ids=str)
def test_weights_and_random_state_are_identical(ranks, shapes, size, overrides):
    assert_no_harm(ranks, train, shapes, overrides, size=size, ways=("hook", "trainer"))


def remap_and_convert(record):
    for each in record["annotations"]:
        x0, y0, x1, y1 = each["bbox"]
        each.update(bbox=[x0, y0, x1 - x0, y1 - y0], category_id=each["category_id"] // 10 - 1, bbox_mode=1)


def jitter_by_call_count(sample, calls):
    sample["image"] = sample["image"] + calls % 3


def train_with_mending_mapper(rank, shapes, way, masks):
    records = d2.as_xyxy(d2.shapes_records(shapes))
    for number, each in enumerate(d2.objects_in(records)):
        each["category_id"] = 10 * (each["category_id"] + 1)
        if number % 7 == 0:
            del each["bbox_mode"]
    d2.register(records, names=None)
    mapper = partial(d2.Mapper, before=remap_and_convert, after=jitter_by_call_count)
    return d2.finish(d2.build(way, {"MODEL.MASK_ON": masks}, mapper=mapper))


@pytest.mark.parametrize("masks", [True, False])
def test_a_mapper_with_state_that_mends_its_records_raises_no_alarm(ranks, shapes, masks):
    notes = [] if masks else ["not-checked"]  # no box can be painted in a format that the records do not declare
    assert_no_harm(ranks, train_with_mending_mapper, shapes, masks, ways=("hook", "trainer"), notes=notes)


def train_on_shuffled_datasets(rank, shapes, way):
    records = d2.shapes_records(shapes)
    d2.register(records[:6])
    DatasetCatalog.register("shuffled", lambda: [records[6 + index] for index in torch.randperm(6)])
    d2.MetadataCatalog.get("shuffled").thing_classes = d2.NAMES
    return d2.finish(d2.build(way, {"DATASETS.TRAIN": ("train", "shuffled")}))


def test_a_dataset_function_that_draws_random_numbers(ranks, shapes):
    assert_no_harm(ranks, train_on_shuffled_datasets, shapes, ways=("hook", "trainer"))


def train_on_ordinary_oddities(rank, shapes, way):
    records = d2.shapes_records(shapes)
    objects = d2.objects_in(records)
    objects[0]["category_id"] = np.int64(1)
    objects[1].update(iscrowd=1, bbox=[0, 0, 0, 0], category_id=99)
    objects[2].update(bbox_mode=1, iscrowd=0.0)
    objects[3].update(bbox=(-0.5, 0, 20, 20), segmentation=[])
    objects[4]["category_id"] = -1
    records[5]["annotations"] = []
    d2.register(records + records[:2], names=None)
    overrides = {"DATALOADER.FILTER_EMPTY_ANNOTATIONS": False, "SOLVER.MAX_ITER": 9, "INPUT.CROP.ENABLED": True}
    return d2.finish(d2.build(way, {**overrides, "MODEL.MASK_ON": False}))


def test_what_is_ordinary_is_left_alone(ranks, shapes):
    assert_no_harm(ranks, train_on_ordinary_oddities, shapes, ways=("hook", "trainer"))


class CopiesTheModel(HookBase):
    def after_step(self):
        pickle.dumps(copy.deepcopy(self.trainer.model))


def train_with_other_hooks(rank, shapes, way):
    d2.register(d2.shapes_records(shapes))
    precise_bn = {"TEST.PRECISE_BN.ENABLED": True, "TEST.PRECISE_BN.NUM_ITER": 2, "TEST.EVAL_PERIOD": 2}
    trainer = d2.build(way, precise_bn)
    trainer.register_hooks([CopiesTheModel() if rank == 0 else None])
    return d2.finish(trainer)


def test_precise_bn_and_copies_of_the_model_between_steps(ranks, shapes):
    assert_no_harm(ranks, train_with_other_hooks, shapes, size=2)


def train_then_resume(rank, shapes, way):
    d2.register(d2.shapes_records(shapes))
    first = d2.build(way, {"SOLVER.MAX_ITER": 2})
    first.train()
    d2.comm.synchronize()
    stock_model = build_model(d2.config())
    assert (
        not DetectionCheckpointer(stock_model).load("out/model_final.pth")["trainer"].get("hooks", {}).get("GuardHook")
    )
    second = d2.build(way)
    second.resume_or_load(resume=True)
    assert second.start_iter == 2
    return d2.finish(second)


def test_checkpoints_load_in_stock_and_resume(ranks, shapes):
    assert_no_harm(ranks, train_then_resume, shapes, size=2, ways=("trainer",))


def train_with_heads(rank, shapes, way, heads):
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build("stock" if way == "flag" else way, {"MODEL.ROI_HEADS.NAME": heads, "SOLVER.MAX_ITER": 5})
    if way == "flag":
        trainer.model = DistributedDataParallel(
            trainer.model.module, broadcast_buffers=False, find_unused_parameters=True
        )
    weights = d2.finish(trainer)
    assert trainer.model.find_unused_parameters and isinstance(trainer.model, GuardedDDP) == (way != "flag")
    return weights


@pytest.mark.parametrize(
    ("heads", "module", "rank", "iteration"),
    [("WithUnusedLayer", "roi_heads.fc1", None, 0), ("WithBranchLoggingZero", "roi_heads.mask_head", 1, 2)],
)
def test_unused_parameters_give_the_weights_of_stock_with_the_flag_on(ranks, shapes, heads, module, rank, iteration):
    job, flag = (ranks(train_with_heads, shapes, way, heads) for way in ("hook", "flag"))
    for guarded, stock in zip(job.results, flag.results, strict=True):
        d2.assert_identical(guarded, stock)
    finding = job.finding("unused-parameters", rank=1)
    assert job.rules() == ["unused-parameters"]
    assert (finding.examples[0]["module"], finding.rank, finding.iteration) == (module, rank, iteration)


def test_stock_crashes_on_an_unused_layer(ranks, shapes):
    assert ranks(train_with_heads, shapes, "stock", "WithUnusedLayer").crashed_with(
        "Expected to have finished reduction"
    )


def test_a_skipped_branch_with_no_loss_of_its_own_trains_on(ranks, shapes):
    job = ranks(train_with_heads, shapes, "hook", "WithBranch")
    d2.assert_identical(job.results[0], ranks(train_with_heads, shapes, "flag", "WithBranchLoggingZero").results[0])
    finding = job.finding("loss-keys-differ")
    assert (finding.rank, finding.iteration, finding.severity) == (1, 2, "warning") and "loss_mask" in finding.message
    assert ranks(train_with_heads, shapes, "flag", "WithBranch").crashed_with("KeyError: 'loss_mask'")


def train_clipped(rank, shapes, way):
    clipping = {"SOLVER.CLIP_GRADIENTS.ENABLED": True, "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "value"}
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build(way, {**clipping, "MODEL.ROI_HEADS.NAME": "WithUnusedLayer"})
    if way == "stock":
        trainer.model.roi_heads.fc1.requires_grad_(False)
        trainer.optimizer.param_groups[:] = [
            {**group, "params": [each for each in group["params"] if each.requires_grad]}
            for group in trainer.optimizer.param_groups
        ]
    weights = d2.finish(trainer)
    return weights, sum(len(group["params"]) for group in trainer.optimizer.param_groups)


def test_clipping_by_value_survives_an_unused_layer(ranks, shapes):
    (guarded, held), (frozen, trained) = (
        ranks(train_clipped, shapes, way, size=1).results[0] for way in ("hook", "stock")
    )
    d2.assert_identical(guarded, frozen)
    assert held == trained + 2


def train_and_look(rank, shapes):
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build("trainer", {"SOLVER.MAX_ITER": 2})
    trainer.register_hooks([GuardHook(ignore=["box-outside-image"])])
    trainer.train()
    leftovers = {"run_step", "after_train", "before_step", "after_step", "_write_metrics"}
    hooks = sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in trainer.model.modules())
    return leftovers & {*vars(trainer), *vars(trainer._trainer)}, hooks


def test_leaves_nothing_behind_and_may_be_registered_twice(ranks, shapes):
    assert ranks(train_and_look, shapes).results == [(set(), 0)] * 2


def train_disabled(rank, shapes):
    d2.register(d2.as_xyxy(d2.shapes_records(shapes)))
    trainer = d2.DefaultTrainer(d2.config({"SOLVER.MAX_ITER": 1}, guard_node=True))
    trainer.register_hooks([GuardHook()])
    trainer.train()


def test_a_disabled_node_logs_one_line_and_does_nothing(ranks, shapes):
    job = ranks(train_disabled, shapes, size=1)
    assert job.results == [None] and job.findings() == []
    assert job.output().count("GUARD.ENABLED is False") == 1


class Opaque(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def forward(self, batch):
        return self.layer(batch).square().mean()


def train_unfamiliar(rank):
    model = Opaque()
    trainer = SimpleTrainer(model, [torch.ones(2, 2)] * 3, torch.optim.SGD(model.parameters(), lr=0.1))
    trainer.register_hooks([GuardHook(output_dir="out")])
    trainer.train(0, 3)


def test_says_what_it_could_not_check_on_an_unfamiliar_trainer(ranks):
    job = ranks(train_unfamiliar, size=1)
    assert job.results == [None] and {finding.severity for finding in job.findings()} == {"note"}
    told = [finding.message.partition(":")[0] for finding in job.findings()]
    assert told == ["class ids", "the training set as a whole", "each record before it is mapped", "ground truth"]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, records):
        self.records = records

    def __iter__(self):
        while True:
            yield copy.deepcopy(random.choice(self.records))


def streaming_loader(records, cfg):
    return build_detection_train_loader(Stream(records), mapper=DatasetMapper(cfg, True), total_batch_size=2)


def train_on_stream(rank, shapes, way, xyxy=False):
    records = d2.shapes_records(shapes)
    return d2.finish(d2.build(way, loader=partial(streaming_loader, d2.as_xyxy(records) if xyxy else records)))


def test_a_stream_is_unchanged_and_its_format_is_still_judged(ranks, shapes):
    job, stock = (ranks(train_on_stream, shapes, way, size=1) for way in ("hook", "stock"))
    d2.assert_identical(job.results[0], stock.results[0])
    assert headlines(job.output()) == ["not-checked"]
    assert ranks(train_on_stream, shapes, "hook", True, size=1).stopped_by("bbox-mode-mismatch").iteration == 0


def train_with_broken_check(rank, shapes, way):
    from d2_ddp_guard.engine import screen

    screen.check_truth = lambda *_: 1 / 0
    return train(rank, shapes, way)


def test_a_check_that_breaks_is_reported_once_and_training_goes_on(ranks, shapes):
    job, stock = (ranks(train_with_broken_check, shapes, way, size=1) for way in ("hook", "stock"))
    d2.assert_identical(job.results[0], stock.results[0])
    assert job.rules() == ["not-checked"] and "ZeroDivisionError" in job.finding("not-checked").stack
