"""What the hook does between `before_train` and the first step."""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import EvalHook

from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.data.requirements import Requirements
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import checks as config_checks
from d2_ddp_guard.integrations.d2.config import lazy_checks, lazy_evaluation, needs
from d2_ddp_guard.integrations.d2.config.access import is_lazy
from d2_ddp_guard.integrations.d2.config.terms import lazy_wording
from d2_ddp_guard.integrations.d2.loading import datasets
from d2_ddp_guard.integrations.d2.loading.fallbacks import spread_over
from d2_ddp_guard.integrations.d2.loading.mapper import GuardedMapper, MapperConfig, unwrapped
from d2_ddp_guard.integrations.d2.loading.reading import FilesBeingRead
from d2_ddp_guard.integrations.d2.preflight import agreement
from d2_ddp_guard.integrations.d2.preflight.stages import Preflight
from d2_ddp_guard.integrations.d2.step.regions import RegionWatch, check_cell_anchors


def inherits(trainer: Any, method: str) -> bool:
    """Whether `trainer` uses this class method as DefaultTrainer has it."""
    return getattr(getattr(trainer, method, None), "__func__", None) is getattr(DefaultTrainer, method).__func__


def check_before_training(
    trainer: Any, guard: Guard, preflight: Preflight, model: torch.nn.Module, regions: RegionWatch
) -> None:
    """Collective."""
    cfg: Any = getattr(trainer, "cfg", None)
    job = guard.job
    parts = (
        guard.check("the loader", private.take_apart, getattr(trainer, "data_loader", None)) or private.LoaderParts()
    )
    mapper = unwrapped(parts.mappers[0]) if parts.maps else object()
    findings = guard.check("the config", config_checks.check_config, cfg) or []
    if isinstance(cfg, CfgNode) and inherits(trainer, "build_model"):
        findings += guard.check("the config", config_checks.check_stock_model, cfg) or []
    findings += guard.check("anchors", check_cell_anchors, model) or []
    findings += guard.check("frozen layers", config_checks.check_frozen_layers, model, cfg) or []
    if cfg is None or is_lazy(cfg):
        job.reporter.reword = lazy_wording(model, has_config=cfg is not None)
        is_last = len(parts.maps) == 1  # a later mapper may add what the first one leaves out
        findings += guard.check("the model", lazy_checks.check_parts, model, mapper if is_last else None) or []
    job.agree(findings)
    agreement.agree_on_trainer(guard, trainer, regions.anchor_generators)

    recipe = guard.check("the model", needs.requirements_of_model, model, mapper, cfg) or Requirements()
    settled = preflight.on_loader(parts, datasets.names_in(cfg), model, recipe)
    tests = _sets_to_rehearse(trainer, cfg)
    if not job.ranks.vote([not tests]).result()[0]:
        build_evaluator = lazy_evaluation.build_evaluator if is_lazy(cfg) else trainer.build_evaluator
        own_loader = not is_lazy(cfg) and not inherits(trainer, "build_test_loader")
        preflight.on_test_sets(tests, partial(build_evaluator, cfg), recipe, own_loader=own_loader)
    preflight.forget()

    if not guard.check("records", _install_mapper, trainer, guard, parts, recipe, settled):
        why = "the loader's workers have already started" if parts.maps else "the loader has no mapper in reach"
        fix = "wrap your mapper in GuardedMapper where you build the loader"
        if not any(isinstance(each, GuardedMapper) for each in parts.mappers):
            job.report([not_checked("each record before it is mapped", why, fix)], on_every_rank=True)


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
    trainer: Any, guard: Guard, parts: private.LoaderParts, recipe: Requirements, settled: frozenset[str] | None
) -> bool:
    if not parts.maps:
        return False
    files = guard.job.progress.files_being_read = FilesBeingRead()
    briefing = MapperConfig(guard.settings, recipe.head, files.slate, settled, spread_over(parts.records))
    return private.replace_mapper(trainer, parts, GuardedMapper(parts.mappers[0]).brief(briefing))
