"""LazyConfigs: under the training script, and in a user's own script with a bare trainer."""

import json
import re
import runpy
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyCall, LazyConfig, instantiate
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import AMPTrainer, SimpleTrainer, default_argument_parser, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.utils.env import seed_all_rng
from omegaconf import OmegaConf

from d2_ddp_guard import GuardHook, install
from d2_ddp_guard.cli.train import parse_arguments
from d2_ddp_guard.core.error import UsageError
from d2_ddp_guard.core.settings import SettingsError
from d2_ddp_guard.core.terminal import render
from d2_ddp_guard.integrations.d2.config.lazy_loading import load_lazy_config
from d2_ddp_guard.integrations.d2.script import lazy_script, yacs_script
from testing import detectors as d2
from testing.commands import TINY
from testing.jobs import headlines
from tests.test_integrations import recipe

LAZY = str(TINY.with_suffix(".py"))
SHRUNK = ["train.max_iter=3", "train.output_dir=out", "dataloader.train.total_batch_size=2"]
SHRUNK += [f"dataloader.{split}.mapper.augmentations.0.short_edge_length=64" for split in ("train", "test")]
YACS_KEY = re.compile(r"\b(MODEL|INPUT|SOLVER|DATASETS|TEST|GUARD)\.[A-Z]")


class HeadsWithUnusedLayer(d2.StandardROIHeads):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.fc1 = torch.nn.Linear(4, 4)


UNUSED_LAYER = f"model.roi_heads._target_={__name__}.HeadsWithUnusedLayer"


def own_script(rank, annotations, line, *overrides, kind=SimpleTrainer, on_rank_1=()):
    """A user's script, with nothing of the guard but `line`: none, "bare" or "cfg"."""
    register_coco_instances("shapes", {}, str(annotations), str(annotations.parent / "images"))
    cfg = LazyConfig.load(LAZY)
    LazyConfig.apply_overrides(cfg, [*SHRUNK, "guard.enabled=True", *overrides, *(on_rank_1 if rank else ())])
    seed_all_rng(7 + rank)
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    optimizer, loader = instantiate(cfg.optimizer), instantiate(cfg.dataloader.train)
    trainer = kind(create_ddp_model(model, **cfg.train.ddp), loader, optimizer)
    saving = hooks.PeriodicCheckpointer(DetectionCheckpointer(model, "out"), 100) if rank == 0 else None
    trainer.register_hooks([hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier)), saving])
    if line:
        trainer.register_hooks([GuardHook(cfg=cfg) if line == "cfg" else GuardHook()])
    assert getattr(trainer, "cfg", None) is (cfg if line == "cfg" else None)
    trainer.train(0, cfg.train.max_iter)
    return {name: value.numpy() for name, value in model.state_dict().items()}


def our_script(rank, annotations, *words):
    coco = ["--coco", "shapes", str(annotations), str(annotations.parent / "images")]
    flags, overrides = ([word for word in words if word.startswith("--") == wanted] for wanted in (True, False))
    words = ["--config-file", LAZY, *coco, *flags, *SHRUNK, "train.seed=7", "guard.enabled=True", *overrides]
    args = parse_arguments(default_argument_parser(), words)
    yacs_script.register_datasets(args.coco)
    lazy_script.run(args, lazy_script.ConfigFile(LAZY, args.opts))


def saved_weights(job):
    return {name: value.numpy() for name, value in torch.load(job.folder / "out" / "model_final.pth")["model"].items()}


def edited(shapes, folder, edit):
    coco = json.loads(shapes.read_text())
    for each in coco["annotations"]:
        edit(each)
    (folder / "images").symlink_to(shapes.parent / "images")
    (folder / "edited.json").write_text(json.dumps(coco))
    return folder / "edited.json"


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_way_in_gives_the_weights_of_an_unguarded_script(ranks, shapes, size):
    stock = ranks(own_script, shapes, None, size=size).results[0]
    for line in ("bare", "cfg"):
        job = ranks(own_script, shapes, line, size=size)
        d2.assert_identical(job.results[0], stock)
        assert job.rules() == [], job.outputs
    job = ranks(our_script, shapes, size=size)
    assert job.results and job.rules() == [] and "copypaste" in job.output(), job.outputs
    d2.assert_identical(saved_weights(job), stock)


def test_with_no_config_the_key_the_names_and_the_folder_are_still_found(ranks, shapes):
    job = ranks(own_script, shapes, "bare", "model.roi_heads.num_classes=2")
    cause = job.stopped_by("num-classes-too-small")  # in the log of rank 1 too, which has no checkpointer
    assert cause.fix == "set model.roi_heads.num_classes to 3" and "annotation_id" in cause.examples[0]
    assert "disc, square, triangle" in render([cause])
    assert ranks(own_script, shapes, None, "model.roi_heads.num_classes=2", size=1).results  # with no error


def test_an_unused_layer_trains_and_the_guard_node_is_obeyed(ranks, shapes):
    job = ranks(own_script, shapes, "cfg", UNUSED_LAYER)
    d2.assert_identical(*({name: value for name, value in each.items() if "norm" not in name} for each in job.results))
    assert job.finding("unused-parameters").examples[0]["module"] == "roi_heads.fc1"
    assert "guard.ignore=[unused-parameters]" in job.finding("unused-parameters").fix
    ranks(own_script, shapes, "cfg", UNUSED_LAYER, "guard.ddp.find_unused=never").stopped_by("unused-parameters")
    assert ranks(own_script, shapes, None, UNUSED_LAYER).crashed_with("Expected to have finished reduction")


def test_ranks_compare_the_config_but_not_what_may_differ(ranks, shapes):
    harmless = ["train.output_dir=out/../out", "train.seed=5", "dataloader.train.num_workers=1", "train.name=second"]
    job = ranks(own_script, shapes, "cfg", on_rank_1=[*harmless, "optimizer.lr=0.5"])
    finding = job.finding("ranks-disagree")
    assert (finding.severity, finding.message) == ("warning", "the ranks differ in optimizer.lr")


@pytest.mark.parametrize(
    ("override", "said", "stock_says"),
    [
        ("dataloader.train.mapper.use_instance_mask=False", "use_instance_mask to True", "gt_masks"),
        ("model.roi_heads.box_predictor.num_classes=2", "box_predictor.num_classes is 2", "out of bounds"),
    ],
)
def test_parts_that_contradict_each_other(ranks, shapes, override, said, stock_says):
    assert said in render([ranks(own_script, shapes, "bare", override, size=1).stopped_by("config-inconsistent")])
    assert ranks(own_script, shapes, None, override, size=1).crashed_with(stock_says)


def test_warnings_name_lazy_keys(ranks, shapes):
    faults = ["train.eval_perid=5", "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.02", "train.max_iter=3"]
    faults += ["model.backbone.bottom_up.stem.norm=FrozenBN", "model.proposal_generator.anchor_generator.sizes=[[300]]"]
    job = ranks(own_script, shapes, "cfg", *faults, size=1)
    told = render(job.findings())
    keys = ["train.eval_period?", "set optimizer.lr", "set train.init_checkpoint", "anchor_generator.sizes"]
    assert [key for key in keys if key not in told] == [] and not YACS_KEY.search(told), told


@pytest.mark.parametrize(
    ("override", "rule", "said"),
    [
        ("dataloader.train.dataset.names=shape", "dataset-not-registered", "did you mean shapes?"),
        ("dataloader.test.dataset.names=shapes_val", "dataset-not-registered", '"shapes_val"'),
        ("dataloader.train.total_batch_size=3", "config-inconsistent", "dataloader.train.total_batch_size is 3"),
        ("model.proposal_generator.anchor_generator.sizes=[[8],[9]]", "config-inconsistent", "model cannot be built"),
    ],
)
def test_the_script_explains_what_would_crash_its_set_up(ranks, shapes, override, rule, said):
    job = ranks(our_script, shapes, override)
    assert said in job.stopped_by(rule).message and "total_loss" not in job.output()


def test_the_script_rehearses_the_evaluation(ranks, shapes, tmp_path):
    no_areas = edited(shapes, tmp_path, lambda each: each.pop("area"))
    words = [no_areas, "model.roi_heads.box_predictor.test_score_thresh=0.0"]
    job = ranks(our_script, *words, size=1)
    assert headlines(job.output()) == ["evaluation-would-fail"] and not list(job.folder.glob("out/*.pth"))
    assert ranks(our_script, *words, "guard.enabled=False", size=1).crashed_with("KeyError: 'area'")


@pytest.mark.slow
def test_the_advice_on_missing_masks_works_as_written(ranks, shapes, tmp_path):
    boxes = edited(shapes, tmp_path, lambda each: each.pop("segmentation"))
    fix = ranks(our_script, boxes, size=1).stopped_by("masks-missing").fix
    job = ranks(our_script, boxes, *re.findall(r"\S+=\S+", fix), size=1)
    assert job.results and job.rules() == []


def under_amp(rank, annotations, line):
    """`AMPTrainer` only asserts that there is a GPU, so that answer is stood in for. Its scaler is real."""

    class OnTheCpu(AMPTrainer):
        def __init__(self, *arguments):
            super().__init__(*arguments, grad_scaler=torch.amp.GradScaler("cpu", init_scale=2.0**127))

        def run_step(self):
            real = torch.cuda.is_available
            torch.cuda.is_available = lambda: setattr(torch.cuda, "is_available", real) or True  # once
            super().run_step()

    return own_script(rank, annotations, line, "train.max_iter=14", kind=OnTheCpu)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has no scaler for the CPU")
def test_amp_trainer_with_gradients_that_overflow_at_first(ranks, shapes):
    job = ranks(under_amp, shapes, "bare")
    d2.assert_identical(job.results[0], ranks(under_amp, shapes, None).results[0])
    assert job.rules() == []


def follow_the_recipe(rank, annotations):
    register_coco_instances("shapes", {}, str(annotations), str(annotations.parent / "images"))
    cfg = LazyConfig.apply_overrides(LazyConfig.load(LAZY), [*SHRUNK, "model.roi_heads.num_classes=2"])
    cfg.optimizer.params.model = model = instantiate(cfg.model)
    Path("recipe.py").write_text(recipe("LazyConfig"))
    given = {"model": model, "loader": instantiate(cfg.dataloader.train), "optimizer": instantiate(cfg.optimizer)}
    runpy.run_path("recipe.py", {**given, "cfg": cfg, "SimpleTrainer": SimpleTrainer})


def test_the_recipe_in_the_docs(ranks, shapes):
    ranks(follow_the_recipe, shapes).stopped_by("num-classes-too-small")


def test_a_typo_in_the_guard_node_fails_on_the_hooks_line():
    cfg = LazyConfig.apply_overrides(LazyConfig.load(LAZY), ["guard.find_unsed=never"])
    with pytest.raises(SettingsError, match="did you mean find_unused"):
        GuardHook(cfg=cfg)


@pytest.mark.parametrize("key", ["guard.find_unused", "guard.ddp.find_unused", "GUARD.DDP.FIND_UNUSED"])
def test_each_spelling_of_a_setting_wins_over_the_file(tmp_path, key):
    path = tmp_path / "mine.py"
    path.write_text(Path(LAZY).read_text() + "guard = dict(find_unused='always', ignore=['box-duplicate'])")
    guard = load_lazy_config(str(path), [f"{key}=never"]).guard
    assert (guard.ddp.find_unused, list(guard.ignore), guard.enabled) == ("never", ["box-duplicate"], False)


@pytest.mark.parametrize(
    "override",
    [
        "model.roi_heads.box_predictor.test_topk_per_image=300",
        "model.roi_heads.proposal_append_gt=False",
        "dataloader.train.aspect_ratio_grouping=False",
        "dataloader.train.mapper.augmentations.1.prob=0.3",
        "train.ddp.find_unused_parameters=True",
        "train.ddp.fp16_compression=True",
        "train.checkpointer.max_to_keep=2",
        "+train.note=mine",
    ],
)
def test_a_key_that_the_file_leaves_out_may_be_set_if_something_reads_it(override):
    key, _, value = override.lstrip("+").partition("=")
    assert str(OmegaConf.select(load_lazy_config(LAZY, [override]), key)) == value


@pytest.mark.parametrize(
    ("path", "overrides"),
    [
        (LAZY, ["model.roi_heads.num_classes=5"]),
        (str(TINY), ["MODEL.ROI_HEADS.NUM_CLASSES", "5", "MODEL.DEVICE", "cuda"]),
    ],
    ids=["lazy", "yacs"],
)
def test_a_model_is_built_on_the_cpu_from_either_kind_of_config(path, overrides):
    _, model = yacs_script.load_model(path, overrides)
    assert (model.roi_heads.box_predictor.num_classes, model.device.type) == (5, "cpu")


def test_a_saved_lazy_config_loads_again_and_a_broken_model_is_named(tmp_path):
    cfg, path = load_lazy_config(LAZY), str(tmp_path / "config.yaml")
    LazyConfig.save(cfg, path)
    assert yacs_script.load_model(path)[1].roi_heads.num_classes == 3
    cfg.model = LazyCall(torch.nn.Linear)(in_features=1)
    LazyConfig.save(cfg, path)
    with pytest.raises(UsageError, match=r"config\.yaml: TypeError.*out_features"):
        yacs_script.load_model(path)


def installed(rank, annotations, *overrides):
    install()
    return own_script(rank, annotations, None, *overrides)


def test_under_install_a_bare_trainer_gets_the_hook_and_its_config(ranks, shapes):
    job = ranks(installed, shapes, "model.roi_heads.num_classes=2", "train.output_dir=out", size=1)
    assert "model.roi_heads.num_classes" in job.stopped_by("num-classes-too-small").fix
