"""Builds the MMDetection model of an incident."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from mmengine import Config, DictAction
from mmengine.registry import MODELS, init_default_scope

from d2_ddp_guard.core.error import UsageError
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.mm.batches import read_sample
from d2_ddp_guard.integrations.mm.driver import RATE_KEY
from d2_ddp_guard.step.ground_truth import on_host
from d2_ddp_guard.step.plain.adapter import record_truths
from d2_ddp_guard.step.rules.wording import IN_KEYWORDS
from d2_ddp_guard.step.state import Adapter
from d2_ddp_guard.stored.incidents import Incident


def build(
    incident: Incident, config_file: str | None, overrides: Sequence[str], modules: Sequence[Mapping[str, Any]]
) -> tuple[Any, torch.nn.Module]:
    if not config_file:
        raise UsageError("an MMDetection config names code to run, so the stored one is not used: pass --config-file")
    try:
        cfg = Config.fromfile(config_file)
        options = Namespace(changes=None)
        DictAction([], "changes")(None, options, overrides)
        cfg.merge_from_dict(options.changes)
        init_default_scope(cfg.get("default_scope", "mmdet"))
        return cfg, MODELS.build(cfg.model)
    except Exception as error:
        reason = next(iter(str(error).splitlines()), "")
        raise UsageError(f"cannot build the model of {config_file}: {type(error).__name__}: {reason}") from None


def fit(guard: Guard, model: torch.nn.Module, cfg: Any) -> Callable[[], None]:
    def note_images(_: Any, keywords: dict[str, Any]) -> None:
        record_truths(guard, on_host([read_sample(each, None) for each in keywords.get("data_samples") or ()]))

    guard.attach(model)
    guard.screens, guard.job.reporter.reword = {"ground truth": note_images}, IN_KEYWORDS
    guard.adapter = Adapter("mmdet", rate_key=RATE_KEY)
    return lambda: None
