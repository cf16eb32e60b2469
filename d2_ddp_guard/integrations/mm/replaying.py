"""Builds the MMDetection model of an incident."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine import Config, DictAction
from mmengine.registry import MODELS, init_default_scope

from d2_ddp_guard.core import UsageError, first_line
from d2_ddp_guard.integrations.mm.adapter import MMDetectionAdapter
from d2_ddp_guard.stored.incidents import Incident


def build(
    incident: Incident, config_file: str | None, overrides: Sequence[str], modules: Sequence[Mapping[str, Any]]
) -> tuple[Any, torch.nn.Module]:
    """Returns the config in `config_file`, with `overrides` applied, and its model. The stored config is never run."""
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
        raise UsageError(f"cannot build the model of {config_file}: {first_line(error)}") from None


def adapter_for(model: torch.nn.Module, cfg: Any) -> MMDetectionAdapter:
    adapter = MMDetectionAdapter(None, None, frozenset())
    adapter.screens_forward = True  # only the forward's arguments were stored
    return adapter
