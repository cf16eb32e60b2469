"""Fits a `Guard` to a detectron2 model. Training and `d2-guard replay` both run their steps under this."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils.events import EventStorage

from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.core.words import near
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2.config import heads, lazy
from d2_ddp_guard.integrations.d2.config.access import is_lazy, value_at
from d2_ddp_guard.integrations.d2.loading import crashes, datasets
from d2_ddp_guard.integrations.d2.step.batches import BatchScreen
from d2_ddp_guard.integrations.d2.step.regions import RegionWatch
from d2_ddp_guard.integrations.d2.step.surviving import Survival
from d2_ddp_guard.step.state import Adapter

YACS, OTHER = "detectron2", "detectron2 without a yacs config"


class StepChecks:
    def __init__(self, guard: Guard, model: torch.nn.Module, cfg: Any) -> None:
        """Collective."""
        guard.attach(model)
        self.inner = inner = guard.watch.module
        self.regions = RegionWatch(guard, inner)
        self._survival = Survival(guard, inner) if guard.settings.on_bad_step == "skip" else None
        head = guard.check("class ids", heads.head_of_model, inner, cfg)
        familiar = heads.has_stock_detection_part(inner)
        is_stock = familiar and type(inner).__module__.startswith("detectron2.modeling")
        guard.screens = {
            "ground truth": BatchScreen(guard, head, familiar=familiar, stock=is_stock),
            "proposals": lambda arguments, _: self.regions.check_precomputed(arguments),
        }
        guard.adapter = guard.check("the config for a replay", _adapter, inner, cfg, guard.job.output_dir) or _adapter(
            inner
        )
        if head is None and not heads.uses_no_object_classes(inner):
            why = f"{type(inner).__name__} does not have exactly one class count that the guard knows"
            guard.job.report([not_checked("class ids", why)], on_every_rank=True)

    def hook_this_step(self) -> None:
        self.regions.hook_this_step()
        if self._survival:
            self._survival.hook_this_step()


def _adapter(model: torch.nn.Module, cfg: Any = None, output_dir: Path | None = None) -> Adapter:
    saved = output_dir and output_dir / "config.yaml"  # by default_setup, with the overrides
    lazy_file = near(saved) if saved and saved.is_file() else "YOUR_CONFIG.py"
    is_yacs = isinstance(cfg, CfgNode)
    names = (datasets.metadata(name, "thing_classes") for name in datasets.names_in(cfg))
    colours = value_at(cfg, "INPUT.FORMAT") or getattr(model, "input_format", None)
    return Adapter(
        name=YACS if is_yacs else OTHER,
        config=dict(lazy.leaves(cfg)) if is_lazy(cfg) else cfg if isinstance(cfg, Mapping) else None,
        around_forward=EventStorage,
        explain=crashes.explain_step,
        # A LazyConfig is code, and nothing in an incident is ever run.
        replay_flags=() if is_yacs else ("--config-file", lazy_file) if is_lazy(cfg) else None,
        class_names=tuple(next(filter(None, names), ())),
        is_bgr=colours != "RGB",
        rate_key="SOLVER.BASE_LR",
    )
