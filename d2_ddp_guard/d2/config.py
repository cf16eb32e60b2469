"""The GUARD node of a yacs config."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from d2_ddp_guard.core.settings import Settings


def add_guard_config(cfg: CfgNode) -> None:
    """Add `GUARD.*` with its defaults. Call it before merging a file or overrides."""
    if "GUARD" not in cfg:
        cfg.GUARD = CfgNode(Settings().as_node())


def guard_node(cfg: Any) -> Mapping[str, Any] | None:
    node = getattr(cfg, "GUARD", None)
    return node if isinstance(node, Mapping) else None


def without_guard(cfg: CfgNode) -> CfgNode:
    """A copy that stock detectron2 can load again."""
    stock = cfg.clone()
    stock.pop("GUARD", None)
    return stock


def value_at(cfg: Any, key: str) -> Any:
    """None if `cfg` has no such dotted key."""
    for part in key.split("."):
        cfg = cfg.get(part) if isinstance(cfg, Mapping) else None
    return cfg
