"""What the guard reads from a config, be it a yacs one or a LazyConfig."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from d2_ddp_guard.core import Settings, SettingsError, first_line


def add_guard_config(cfg: CfgNode) -> None:
    """Add `GUARD.*` with its defaults. Call it before merging a file or overrides."""
    if "GUARD" not in cfg:
        cfg.GUARD = CfgNode(Settings().as_node())


def is_lazy(cfg: Any) -> bool:
    return isinstance(cfg, DictConfig)


def guard_node(cfg: Any) -> Mapping[str, Any] | None:
    if not is_lazy(cfg):
        node = getattr(cfg, "GUARD", None)
        return node if isinstance(node, Mapping) else None
    name = next((name for name in ("guard", "GUARD") if name in cfg), None)
    if name is None:
        return None
    try:
        settings: Any = OmegaConf.to_container(cfg[name], resolve=True) if is_lazy(cfg[name]) else None
    except OmegaConfBaseException as error:
        raise SettingsError(f"cannot read {name}: {first_line(error)}") from None
    if settings is None:
        raise SettingsError(f"{name} must be a dict of settings, such as dict(enabled=True)")
    return dict(settings)


def output_dir_in(cfg: Any) -> Any:
    """Under the keys at which detectron2's `default_setup` looks."""
    if is_lazy(cfg):
        return value_at(cfg, "OUTPUT_DIR") or value_at(cfg, "output_dir") or value_at(cfg, "train.output_dir")
    return getattr(cfg, "OUTPUT_DIR", None)


def without_guard(cfg: CfgNode) -> CfgNode:
    """A copy that stock detectron2 can load again."""
    stock = cfg.clone()
    stock.pop("GUARD", None)
    return stock


def value_at(cfg: Any, key: str, default: Any = None) -> Any:
    """`default` if `cfg` has no such dotted key, or only a reference that leads nowhere."""
    try:
        for part in key.split("."):
            cfg = cfg.get(part) if isinstance(cfg, Mapping) else None
    except OmegaConfBaseException:
        return default
    return default if cfg is None else cfg
