"""Builds the detectron2 model of an incident."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode

from d2_ddp_guard.core import UsageError
from d2_ddp_guard.integrations.d2.script import yacs_script
from d2_ddp_guard.integrations.d2.step import adapter
from d2_ddp_guard.stored.incidents import Incident

adapter_for = adapter.Detectron2Adapter


def build(
    incident: Incident, config_file: str | None, overrides: Sequence[str], modules: Sequence[Mapping[str, Any]]
) -> tuple[Any, torch.nn.Module]:
    """Returns the config and its model on the CPU: from `config_file` if given, or else from the incident's config."""
    assert incident.step
    if config_file:
        return yacs_script.load_model(config_file, overrides, modules)
    if incident.step.adapter != adapter.YACS or not isinstance(incident.config, dict):
        raise UsageError("this run had no yacs config to store: give its model with --config-file or --build")
    cfg = yacs_script.default_config(modules)
    _overlay(cfg, incident.config)
    yacs_script.apply_overrides(cfg, overrides)
    return cfg, yacs_script.build_on_cpu(cfg, "the incident's config")


def _overlay(node: CfgNode, stored: Mapping[str, Any]) -> None:
    """Writes the `stored` config into `node`. yacs' own merge would reject the user's keys, and evaluate strings."""
    for key, value in stored.items():
        if isinstance(value, dict):
            node[key] = node[key] if isinstance(node.get(key), CfgNode) else CfgNode()
            _overlay(node[key], value)
        elif isinstance(value, list) and not isinstance(node.get(key), list):
            node[key] = tuple(value)
        else:
            node[key] = {"inf": math.inf, "-inf": -math.inf}.get(value, value) if isinstance(value, str) else value
