"""What the hook does between `before_train` and the first step."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import EvalHook

from d2_ddp_guard.core import Settings, not_checked
from d2_ddp_guard.data import Requirements
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import checks as config_checks
from d2_ddp_guard.integrations.d2.config import lazy_checks, lazy_evaluation, needs
from d2_ddp_guard.integrations.d2.config.access import is_lazy
from d2_ddp_guard.integrations.d2.config.terms import terms_of
from d2_ddp_guard.integrations.d2.loading import datasets
from d2_ddp_guard.integrations.d2.loading.fallbacks import spread_over
from d2_ddp_guard.integrations.d2.loading.mapper import GuardedMapper, MapperConfig, unwrapped
from d2_ddp_guard.integrations.d2.loading.reading import FilesBeingRead
from d2_ddp_guard.integrations.d2.preflight import agreement
from d2_ddp_guard.integrations.d2.preflight.stages import DataStages
from d2_ddp_guard.integrations.d2.step.regions import anchor_generators, check_cell_anchors


def inherits(trainer: Any, method: str) -> bool:
    """Whether `trainer` uses this class method as DefaultTrainer has it."""
    return getattr(getattr(trainer, method, None), "__func__", None) is getattr(DefaultTrainer, method).__func__


def check_before_training(
    trainer: Any, guard: Guard, stages: DataStages, model: torch.nn.Module
) -> Callable[[], Sequence[str]]:
    """Collective. Returns a function that tells which files the loader is reading."""
    cfg: Any = getattr(trainer, "cfg", None)
    preflight, run = guard.preflight, guard.preflight.run
    parts = run("the loader", private.take_apart, getattr(trainer, "data_loader", None)) or private.LoaderParts()
    mapper = unwrapped(parts.mappers[0]) if parts.maps else object()
    findings = run("the config", config_checks.check_config, cfg) or []
    if isinstance(cfg, CfgNode) and inherits(trainer, "build_model"):
        findings += run("the config", config_checks.check_stock_model, cfg) or []
    findings += run("anchors", check_cell_anchors, model, terms_of(cfg, model)) or []
    findings += run("frozen layers", config_checks.check_frozen_layers, model, cfg) or []
    if cfg is None or is_lazy(cfg):
        is_last = len(parts.maps) == 1  # a later mapper may add what the first one leaves out
        findings += run("the model", lazy_checks.check_parts, model, mapper if is_last else None) or []
    preflight.agree(findings)
    agreement.agree_on_trainer(guard, trainer, anchor_generators(model))

    requirements = run("the model", needs.requirements_of_model, model, mapper, cfg) or Requirements()
    settled = stages.on_loader(parts, datasets.names_in(cfg), model, requirements)
    tests = _sets_to_rehearse(trainer, cfg)
    if not preflight.any(not tests):
        build_evaluator = lazy_evaluation.build_evaluator if is_lazy(cfg) else trainer.build_evaluator
        own_loader = not is_lazy(cfg) and not inherits(trainer, "build_test_loader")
        stages.on_test_sets(tests, partial(build_evaluator, cfg), requirements, own_loader=own_loader)
    stages.forget()

    files = run("records", _install_mapper, trainer, guard.settings, parts, requirements, settled)
    if not files and not any(isinstance(each, GuardedMapper) for each in parts.mappers):
        why = "the loader's workers have already started" if parts.maps else "the loader has no mapper in reach"
        fix = "wrap your mapper in GuardedMapper where you build the loader"
        preflight.report([not_checked("each record before it is mapped", why, fix)])
    return files or tuple


def _sets_to_rehearse(trainer: Any, cfg: Any) -> list[str]:
    hooks = private.hooks_of(trainer)
    if is_lazy(cfg):
        is_known = any(isinstance(hook, lazy_evaluation.LazyEvalHook) for hook in hooks)
        return lazy_evaluation.sets_to_rehearse(cfg) if is_known else []
    evaluates = inherits(trainer, "test") and any(isinstance(hook, EvalHook) for hook in hooks)
    names = datasets.names_in(cfg, "TEST") if evaluates and not isinstance(cfg.DATASETS.TEST, str) else []
    # A loader of the user's may know datasets that are not registered, and may mend records, but no COCO file.
    return names if inherits(trainer, "build_test_loader") else list(filter(datasets.stock_coco_file, names))


def _install_mapper(
    trainer: Any,
    settings: Settings,
    parts: private.LoaderParts,
    requirements: Requirements,
    settled: frozenset[str] | None,
) -> FilesBeingRead | None:
    if not parts.maps:
        return None
    files = FilesBeingRead()
    config = MapperConfig(
        settings, requirements.head, files.slate, requirements.terms, settled, spread_over(parts.records)
    )
    return files if private.replace_mapper(trainer, parts, GuardedMapper(parts.mappers[0]).configure(config)) else None
