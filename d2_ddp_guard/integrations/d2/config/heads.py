"""How many classes a model really has, and which config key says so."""

from typing import Any

import torch
from detectron2 import modeling
from detectron2.modeling import META_ARCH_REGISTRY, ROI_HEADS_REGISTRY, RetinaNet, ROIHeads
from detectron2.modeling.meta_arch.fcos import FCOS
from detectron2.modeling.proposal_generator import RPN

from d2_ddp_guard.data import Head
from d2_ddp_guard.integrations.d2.config.access import value_at

_ROI_KEY, _RETINANET_KEY = "MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.RETINANET.NUM_CLASSES"
_DEFAULT_COUNT = 80


def uses_no_object_classes(model: torch.nn.Module) -> bool:
    kinds = (modeling.ProposalNetwork, modeling.SemanticSegmentor)
    return any(isinstance(module, kinds) for module in model.modules())


def has_stock_detection_part(model: torch.nn.Module) -> bool:
    return any(isinstance(module, (RPN, ROIHeads, RetinaNet, FCOS)) for module in model.modules())


def head_of_model(model: torch.nn.Module, cfg: Any) -> Head | None:
    """None for a model with no stock head, or with several that differ."""
    # By type, never by attribute name: ResNet has a `num_classes` too.
    heads = {name: module for name, module in model.named_modules() if isinstance(module, (ROIHeads, RetinaNet, FCOS))}
    counts = {getattr(module, "num_classes", None) for module in heads.values()}
    if len(counts) != 1 or not isinstance(count := counts.pop(), int):
        return None
    name, module = next(iter(heads.items()))
    is_fcos = isinstance(module, FCOS)
    key = _ROI_KEY if isinstance(module, ROIHeads) else "MODEL.FCOS.NUM_CLASSES" if is_fcos else _RETINANET_KEY
    if value_at(cfg, key) != count:  # built by hand, or from a LazyConfig
        key = ".".join(filter(None, ["model", name, "num_classes"]))
    return _head(count, key, cfg, ignores_minus_one=not is_fcos)


def head_of_config(cfg: Any) -> Head | None:
    """The head that `build_model(cfg)` will have. None unless all its parts are detectron2's own."""
    architecture = value_at(cfg, "MODEL.META_ARCHITECTURE")
    if not _is_stock(META_ARCH_REGISTRY, architecture):
        return None
    if architecture == "RetinaNet":
        return _head(value_at(cfg, _RETINANET_KEY), _RETINANET_KEY, cfg)
    if architecture in ("GeneralizedRCNN", "PanopticFPN") and _is_stock(ROI_HEADS_REGISTRY, cfg.MODEL.ROI_HEADS.NAME):
        return _head(value_at(cfg, _ROI_KEY), _ROI_KEY, cfg)
    return None


def _is_stock(registry: Any, name: str) -> bool:
    return name in registry and registry.get(name).__module__.startswith("detectron2.modeling")


def _head(count: int, key: str, cfg: Any, *, ignores_minus_one: bool = True) -> Head:
    others = {other: value_at(cfg, other) for other in (_ROI_KEY, _RETINANET_KEY) if other != key}
    unread = {other: value for other, value in others.items() if value not in (None, _DEFAULT_COUNT, count)}
    return Head(count, key, ignores_minus_one, unread)
