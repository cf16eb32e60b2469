"""Checks a learning-rate schedule before the run, by computing the rates that it will give."""

from typing import Any

import numpy as np
from detectron2.engine.hooks import LRScheduler
from detectron2.solver import LRMultiplier
from fvcore.common.param_scheduler import ParamScheduler

from d2_ddp_guard.core import Finding, Vocabulary
from d2_ddp_guard.data.rules import config as rules
from d2_ddp_guard.integrations.d2.config import terms_for_rate, terms_of, value_at
from d2_ddp_guard.integrations.d2.preflight.private import factor_of
from d2_ddp_guard.integrations.d2.private import hooks_of

_MOST_ASKED = 500


def check_trainer(trainer: Any) -> list[Finding]:
    """Checks the trainer's schedule if it has exactly one `LRScheduler` hook. Several may take over from each other."""
    hooks, cfg = [hook for hook in hooks_of(trainer) if type(hook) is LRScheduler], getattr(trainer, "cfg", None)
    if len(hooks) != 1:
        return []
    terms, scheduler = terms_of(cfg), hooks[0].scheduler
    configured, real = value_at(cfg, terms.learning_rate), getattr(scheduler, "base_lrs", [0])
    rate = configured if configured in real else max(real)
    if not isinstance(rate, (int, float)):
        return []
    return check_scheduler(scheduler, rate, trainer.max_iter, terms_for_rate(cfg, terms, rate))


def check_scheduler(
    scheduler: LRMultiplier | ParamScheduler, rate: float, steps: int, terms: Vocabulary
) -> list[Finding]:
    """Samples the scheduler over `steps` iterations, and returns the findings about the rates that it gives."""
    if steps < 1 or not (factor := factor_of(scheduler, steps)):
        return []
    # A warm-up may end anywhere, but most often early.
    spread = np.concatenate([np.linspace(1, steps, _MOST_ASKED), np.geomspace(1, steps, _MOST_ASKED)])
    factors = {iteration: factor(iteration) for iteration in (np.unique(spread.round().astype(int)) - 1).tolist()}
    return list(rules.check_schedule(rate, factors, steps, terms))
