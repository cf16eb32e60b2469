"""What the training script does on each rank."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import yaml
from detectron2 import evaluation
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import default_argument_parser as default_argument_parser  # for the command line
from detectron2.engine import default_setup
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr
from omegaconf import DictConfig

from d2_ddp_guard.core import YACS, Settings, UsageError, did_you_mean, first_line, flatten
from d2_ddp_guard.data.rules.config import head_discarded
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import add_guard_config, needs, without_guard
from d2_ddp_guard.integrations.d2.config.lazy_loading import is_lazy_file, load_lazy_config
from d2_ddp_guard.integrations.d2.preflight.stages import DataStages
from d2_ddp_guard.integrations.d2.trainer import GuardedTrainer
from d2_ddp_guard.step.state import Setup

# What yacs raises for a file that it cannot use.
_REFUSALS = (KeyError, ValueError, AssertionError, AttributeError, TypeError, OSError, RecursionError, yaml.YAMLError)


class Trainer(GuardedTrainer):
    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        folder = os.path.join(cfg.OUTPUT_DIR, "inference")
        if len(cfg.DATASETS.TEST) > 1:
            folder = os.path.join(folder, dataset_name)
        kind = MetadataCatalog.get(dataset_name).get("evaluator_type", "coco")
        sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS
        builders = {
            "coco": [lambda: evaluation.COCOEvaluator(dataset_name, output_dir=folder, kpt_oks_sigmas=sigmas)],
            "sem_seg": [lambda: evaluation.SemSegEvaluator(dataset_name, output_dir=folder)],
            "lvis": [lambda: evaluation.LVISEvaluator(dataset_name, output_dir=folder)],
            "pascal_voc": [lambda: evaluation.PascalVOCDetectionEvaluator(dataset_name)],
        }
        panoptic = [lambda: evaluation.COCOPanopticEvaluator(dataset_name, folder)]
        builders["coco_panoptic_seg"] = builders["sem_seg"] + builders["coco"] + panoptic
        if kind not in builders:
            raise NotImplementedError(f'no evaluator for "{dataset_name}", whose evaluator_type is {kind}')
        return evaluation.DatasetEvaluators([build() for build in builders[kind]])


def default_config(modules: Sequence[Mapping[str, Any]]) -> CfgNode:
    """`modules` are the globals of the user's code, whose `add_*_config` functions add its keys."""
    silence_iopath()
    cfg = get_cfg()
    add_guard_config(cfg)
    for name, function in (each for module in modules for each in module.items()):
        if re.fullmatch(r"add_\w+_config", name) and callable(function):
            function(cfg)
    return cfg


def load_config(path: str, overrides: Sequence[str], modules: Sequence[Mapping[str, Any]] = ()) -> CfgNode:
    cfg = default_config(modules)
    known = dict(flatten(cfg))
    if not os.path.isfile(path):
        raise UsageError(f"--config-file {path}: no such file" if path else "--config-file is needed")
    if is_lazy_file(path):
        raise UsageError(f"{path} is a LazyConfig, and this command takes a yacs config")
    try:
        cfg.merge_from_file(path)
    except _REFUSALS as error:
        raise UsageError(f"cannot use {path}: {_reason(error, known)}") from None
    apply_overrides(cfg, overrides)
    Settings().updated(cfg.GUARD)
    cfg.freeze()
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[str]) -> None:
    known = dict(flatten(cfg))
    if flags := [word for word in overrides if word.startswith("--")]:
        raise UsageError(f"{flags[0]} must come before the KEY VALUE overrides")
    if len(overrides) % 2:
        raise UsageError(f"the overrides must be KEY VALUE pairs, but they are: {' '.join(overrides)}")
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        try:
            cfg.merge_from_list([key, value])
        except (KeyError, ValueError, AssertionError) as error:
            raise UsageError(f"cannot set {key} to {value}: {_reason(error, known, key)}") from None


def load_model(
    path: str, overrides: Sequence[str] = (), modules: Sequence[Mapping[str, Any]] = ()
) -> tuple[CfgNode | DictConfig, torch.nn.Module]:
    """A yacs config or a LazyConfig, and its model on the CPU with no weights loaded. Raises UsageError.

    `overrides` are KEY VALUE pairs for the former, and key=value words for the latter.
    """
    silence_iopath()
    is_lazy = is_lazy_file(path)
    cfg = load_lazy_config(path, overrides) if is_lazy else load_config(path, overrides, modules)
    return cfg, build_on_cpu(cfg, path)


def build_on_cpu(cfg: CfgNode | DictConfig, source: str) -> torch.nn.Module:
    try:
        if isinstance(cfg, DictConfig):
            return instantiate(cfg.model).cpu()  # type: ignore[no-any-return]
        cfg.merge_from_list(["MODEL.DEVICE", "cpu"])
        return build_model(cfg)  # type: ignore[no-any-return]
    except Exception as error:
        raise UsageError(f"cannot build the model of {source}: {first_line(error)}") from None


def silence_iopath() -> None:
    """Its telemetry, which reports to nobody, prints a traceback in 0.1.9."""
    for manager in (PathManager, g_pathmgr):
        if hasattr(manager, "set_logging"):
            manager.set_logging(False)


def _reason(error: Exception, known: dict[str, Any], key: str = "") -> str:
    text = " ".join(str(error).strip("'").split())
    if text.startswith("Non-existent"):
        key = key or text.rpartition(" ")[2]
        return f"there is no key {key}{did_you_mean(key, known)}"
    if text.startswith("Type mismatch"):
        key = key or text.rpartition(" ")[2]
        if isinstance(known.get(key), tuple):
            return f"""{key} takes a tuple, such as '("name",)' with its comma"""
        return f"{key} takes a value of type {type(known.get(key)).__name__}, like {known.get(key)!r}"
    return text


def register_datasets(files: Sequence[Sequence[str]]) -> None:
    for name, annotations, images in files:
        if name in DatasetCatalog:
            raise UsageError(f"--coco {name}: a dataset of that name is already registered")
        if not os.path.isfile(annotations):
            raise UsageError(f"--coco {name}: the annotation file {annotations} does not exist")
        if not os.path.isdir(images):
            raise UsageError(f"--coco {name}: the image folder {images} does not exist")
        register_coco_instances(name, {}, annotations, images)


def register_on_this_rank(files: Sequence[Sequence[str]]) -> None:
    if comm.get_world_size() > 1:  # a spawned rank has none of its parent's datasets
        for name, _, _ in files:
            DatasetCatalog.pop(name, None)
        register_datasets(files)


def run(args: argparse.Namespace, cfg: CfgNode) -> None:
    silence_iopath()
    register_on_this_rank(args.coco)
    # The config.yaml that this saves is what people give to stock tools for inference.
    default_setup(without_guard(cfg), args)
    if not args.eval_only:
        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=args.resume)
        trainer.train()
    elif cfg.GUARD.ENABLED:
        with Guard(output_dir=cfg.OUTPUT_DIR, **cfg.GUARD) as guard, guard.supervise():
            guard.speak(YACS)
            guard.start(Setup(is_trainer=True, slow_code=private.slow_code))
            _evaluate(cfg, args.resume, guard)
    else:
        _evaluate(cfg, args.resume)


def load_for_scoring(model: torch.nn.Module, output_dir: str, weights: str, resume: bool, guard: Guard | None) -> None:
    """Collective under a guard, which reports a head that the weights do not fit."""
    checkpointer = DetectionCheckpointer(model, output_dir)
    skipped = private.load_noting_shapes(checkpointer, weights, resume=resume)
    if guard:
        weights = checkpointer.get_checkpoint_file() if resume and checkpointer.has_checkpoint() else weights
        guard.preflight.agree([head_discarded(skipped, weights)] if skipped else [])


def _evaluate(cfg: CfgNode, resume: bool, guard: Guard | None = None) -> None:
    model = Trainer.build_model(cfg)
    load_for_scoring(model, cfg.OUTPUT_DIR, cfg.MODEL.WEIGHTS, resume, guard)
    if guard:
        requirements = needs.requirements_of_model(model, None, cfg)
        DataStages(guard).on_test_sets(list(cfg.DATASETS.TEST), partial(Trainer.build_evaluator, cfg), requirements)
    results = Trainer.test(cfg, model)
    if comm.is_main_process():
        evaluation.verify_results(cfg, results)
