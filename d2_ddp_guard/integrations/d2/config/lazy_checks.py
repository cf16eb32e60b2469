"""The config rules, for a LazyConfig and for the parts that it sets up one by one."""

from typing import Any

import torch
from detectron2.data import DatasetMapper
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, Res5ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from omegaconf import DictConfig

from d2_ddp_guard.core import Finding
from d2_ddp_guard.data.rules import config as rules
from d2_ddp_guard.integrations.d2.config import lazy
from d2_ddp_guard.integrations.d2.config.access import value_at
from d2_ddp_guard.integrations.d2.config.terms import LAZY

_GROUND_TRUTH = (("mask_on", "use_instance_mask", "mask"), ("keypoint_on", "use_keypoint", "keypoint"))


def check_config(cfg: DictConfig) -> list[Finding]:
    """What holds whichever script reads it."""
    return [*_misspelt_keys(cfg), *_learning_rate(cfg)]


def check_batch(cfg: DictConfig, ranks: int) -> list[Finding]:
    batch = value_at(cfg, LAZY.batch_size)
    is_stock = isinstance(batch, int) and lazy.target_at(cfg, "dataloader.train") is lazy.build_detection_train_loader
    return list(rules.check_batch(batch, ranks, LAZY)) if is_stock else []


def check_parts(model: torch.nn.Module, mapper: Any) -> list[Finding]:
    """One yacs key sets several parts alike; given apart, they can disagree. A subclass may mean them to."""
    heads: Any = getattr(model, "roi_heads", None)
    if not _is_stock(model) or type(heads) not in (StandardROIHeads, Res5ROIHeads, CascadeROIHeads):
        return []
    findings = []
    predictors = [each for each in heads.box_predictor.modules() if type(each) is FastRCNNOutputLayers]
    if count := next((each.num_classes for each in predictors if each.num_classes != heads.num_classes), None):
        argument = "box_predictors" if type(heads) is CascadeROIHeads else "box_predictor"
        counts = {"model.roi_heads.num_classes": heads.num_classes, f"model.roi_heads.{argument}.num_classes": count}
        what = "the ROI heads and their box predictor have different class counts"
        findings.append(rules.inconsistent(what, counts, list(counts), "set both to the number of classes"))
    for head_is_on, switch, kind in _GROUND_TRUTH if type(mapper) is DatasetMapper else ():
        if getattr(heads, head_is_on, False) and not getattr(mapper, switch):
            key = f"dataloader.train.mapper.{switch}"
            what = f"the model has a {kind} head, but the mapper throws the {kind}s away"
            findings.append(rules.inconsistent(what, {key: False}, [key], f"set {key} to True, or remove the head"))
    return findings


def _is_stock(model: torch.nn.Module) -> bool:
    return type(model).__module__.startswith("detectron2.modeling.")


def _misspelt_keys(cfg: DictConfig) -> list[Finding]:
    """A call refuses a keyword that it does not know, but `train` is a plain dict."""
    train = value_at(cfg, "train")
    if not isinstance(train, DictConfig):
        return []
    real = [f"train.{name}" for name in (*lazy.TRAIN_DEFAULTS, "max_iter")]
    written = {f"train.{name!s}": value_at(cfg, f"train.{name!s}") for name in train}
    # With no real key beside it, it is the user's own name for that setting.
    present = [key for key in real if written.get(key) is not None]
    config = {key: value for key, value in written.items() if key in present or key not in real}
    return list(rules.check_keys(config, present))


def _learning_rate(cfg: DictConfig) -> list[Finding]:
    rate, batch = value_at(cfg, LAZY.learning_rate), value_at(cfg, LAZY.batch_size)
    if lazy.target_at(cfg, "optimizer") is not torch.optim.SGD or not isinstance(batch, int):
        return []
    architecture = getattr(lazy.target_at(cfg, "model"), "__name__", "")
    return list(rules.check_learning_rate(architecture, rate, batch, LAZY))
