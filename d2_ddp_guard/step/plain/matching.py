"""Chooses the adapter for a model in a loop that no driver of a framework runs."""

import sys
from pathlib import Path

import torch

from d2_ddp_guard import frameworks
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.plain.adapter import PlainAdapter, UsersHints


def adapter_for(model: torch.nn.Module, hints: UsersHints, output_dir: Path | None) -> Adapter:
    """Returns the adapter of a framework that knows `model`, unless the user has described the targets."""
    for imported, name in filter(None, (each.loop_adapter for each in frameworks.FRAMEWORKS.values())):
        is_worth_trying = hints == UsersHints() and imported in sys.modules
        if is_worth_trying and (adapter := frameworks.load(name).match(model, output_dir)):
            return adapter  # type: ignore[no-any-return]
    return PlainAdapter(model, hints)
