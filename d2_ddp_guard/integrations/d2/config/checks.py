"""Gathers the facts that the config rules judge."""

from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.layers import FrozenBatchNorm2d
from detectron2.solver import build_lr_scheduler

from d2_ddp_guard.core import YACS, Finding, Settings, flatten
from d2_ddp_guard.data.rules import config as rules
from d2_ddp_guard.data.rules.sources import not_a_tuple
from d2_ddp_guard.integrations.d2.config import lazy_checks
from d2_ddp_guard.integrations.d2.config.access import is_lazy, value_at
from d2_ddp_guard.integrations.d2.config.terms import terms_of


def check_config(cfg: Any) -> list[Finding]:
    """What holds whoever builds the model and the loader."""
    if is_lazy(cfg):
        return lazy_checks.check_config(cfg)
    if not isinstance(cfg, CfgNode):
        return []
    config, real = dict(flatten(cfg)), dict(flatten({**get_cfg(), "GUARD": Settings().as_node()}))
    findings = list(rules.check_keys(config, real))
    findings += rules.check_learning_rate(
        cfg.MODEL.META_ARCHITECTURE, cfg.SOLVER.BASE_LR, cfg.SOLVER.IMS_PER_BATCH, YACS
    )
    # detectron2 takes one name for TRAIN, but reads a string in TEST letter by letter.
    return [*findings, not_a_tuple("DATASETS.TEST", cfg.DATASETS.TEST)] if _is_text(cfg.DATASETS.TEST) else findings


def check_stock_model(cfg: CfgNode) -> list[Finding]:
    return list(rules.check_model_keys(dict(flatten(cfg))))


def check_stock_loader(cfg: CfgNode, ranks: int) -> list[Finding]:
    return list(rules.check_batch(cfg.SOLVER.IMS_PER_BATCH, ranks, YACS))


def check_stock_scheduler(cfg: CfgNode) -> list[Finding]:
    """Versions differ in which milestones they bear, so this one is tried."""
    try:
        build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0))
    except (ValueError, AssertionError, ZeroDivisionError) as error:
        keys = ["SOLVER.LR_SCHEDULER_NAME", "SOLVER.STEPS", "SOLVER.MAX_ITER"]
        fix = (
            "make SOLVER.STEPS rise, and end below SOLVER.MAX_ITER"
            if "ilestone" in str(error)
            else "correct these keys"
        )
        return [
            rules.inconsistent(f"the learning-rate schedule cannot be built: {error}", dict(flatten(cfg)), keys, fix)
        ]
    return []


def check_frozen_layers(model: torch.nn.Module, cfg: Any) -> list[Finding]:
    """On the model as it is about to train, so a forgotten `resume_or_load` shows too."""
    frozen = {name: module for name, module in model.named_modules() if isinstance(module, FrozenBatchNorm2d)}
    if not frozen:
        return []
    values = [torch.cat([each.weight - 1, each.bias, each.running_mean]).cpu() for each in frozen.values()]
    if torch.cat(values).any():
        return []
    terms = terms_of(cfg, model)
    return [rules.frozen_without_weights(list(frozen), value_at(cfg, terms.weights), terms)]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)
