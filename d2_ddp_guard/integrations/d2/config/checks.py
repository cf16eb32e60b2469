"""Runs the config rules on a yacs config, a LazyConfig, or the model and mapper built from one."""

import re
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, Res5ROIHeads, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.solver import build_lr_scheduler
from omegaconf import DictConfig

from d2_ddp_guard.core import Finding, Settings, flatten
from d2_ddp_guard.data.rules import config as rules
from d2_ddp_guard.data.rules.sources import not_a_tuple
from d2_ddp_guard.integrations.d2.config import is_lazy, lazy, terms_of, value_at
from d2_ddp_guard.integrations.d2.config.needs import is_stock_model
from d2_ddp_guard.integrations.d2.config.readers import is_read

_GROUND_TRUTH = (("mask_on", "use_instance_mask", "mask"), ("keypoint_on", "use_keypoint", "keypoint"))


def check_config(cfg: Any) -> list[Finding]:
    """Returns findings for misspelt or misplaced keys. These apply whatever code builds the model and the loader."""
    if is_lazy(cfg):
        return _misspelt_keys(cfg) or _misplaced_keys(cfg)
    if not isinstance(cfg, CfgNode):
        return []
    config, real = dict(flatten(cfg)), dict(flatten({**get_cfg(), "GUARD": Settings().as_node()}))
    misspelt = list(rules.check_keys(config, real, is_read))
    sections = {key.rpartition(".")[0] for key in real}
    stock = {key: value for key, value in config.items() if key.rpartition(".")[0] in sections}
    own = stock.keys() - real.keys() - {finding.examples[0]["key"] for finding in misspelt}
    return [*misspelt, *rules.check_levels(stock, own, is_read)]


def check_test_names(cfg: CfgNode) -> list[Finding]:
    """Returns a finding if DATASETS.TEST is a string.

    detectron2 accepts a single name for TRAIN, but its `test` iterates over a string in TEST letter by letter.
    """
    names = cfg.DATASETS.TEST
    return [not_a_tuple("DATASETS.TEST", names)] if names and isinstance(names, str) else []


def check_stock_model(cfg: CfgNode) -> list[Finding]:
    return list(rules.check_model_keys(dict(flatten(cfg))))


def check_stock_loader(cfg: Any, ranks: int) -> list[Finding]:
    """Returns a finding if detectron2's own loader cannot divide the batch size among `ranks`."""
    terms = terms_of(cfg)
    is_stock = not is_lazy(cfg) or lazy.target_at(cfg, "dataloader.train") is build_detection_train_loader
    batch = value_at(cfg, terms.batch_size)
    return list(rules.check_batch(batch, ranks, terms)) if is_stock and isinstance(batch, int) else []


def stock_scheduler(cfg: CfgNode) -> Any:
    """Returns the learning-rate scheduler that detectron2 builds from `cfg`, on a dummy optimizer."""
    return build_lr_scheduler(cfg, torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=abs(cfg.SOLVER.BASE_LR)))


def check_stock_scheduler(cfg: CfgNode) -> list[Finding]:
    """Returns a finding if the scheduler cannot be built. It is tried, since versions accept different milestones."""
    try:
        stock_scheduler(cfg)
    except (ValueError, AssertionError, ZeroDivisionError) as error:
        keys = ["SOLVER.LR_SCHEDULER_NAME", "SOLVER.STEPS", "SOLVER.MAX_ITER"]
        is_order = "ilestone" in str(error)
        fix = "make SOLVER.STEPS rise, and end below SOLVER.MAX_ITER" if is_order else "correct these keys"
        what = f"the learning-rate schedule cannot be built: {error}"
        return [rules.inconsistent(what, dict(flatten(cfg)), keys, fix)]
    return []


def check_frozen_layers(model: torch.nn.Module, cfg: Any) -> list[Finding]:
    """Returns a finding if all FrozenBatchNorm2d layers still have their initial values, so no weights were loaded.

    It inspects the model as it is about to train, so it also catches a forgotten `resume_or_load`.
    """
    frozen = {name: module for name, module in model.named_modules() if isinstance(module, FrozenBatchNorm2d)}
    values = [torch.cat([each.weight - 1, each.bias, each.running_mean]).cpu() for each in frozen.values()]
    if not frozen or torch.cat(values).any():
        return []
    terms = terms_of(cfg, model)
    return [rules.frozen_without_weights(list(frozen), value_at(cfg, terms.weights), terms)]


def check_parts(model: torch.nn.Module, mapper: Any) -> list[Finding]:
    """Returns findings if the ROI heads disagree with their box predictor or the mapper on classes, masks or keypoints.

    One yacs key sets all of these parts, but they can disagree when built separately. Subclasses are not checked, since
    they may differ on purpose.
    """
    heads: Any = getattr(model, "roi_heads", None)
    if not is_stock_model(model) or type(heads) not in (StandardROIHeads, Res5ROIHeads, CascadeROIHeads):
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


def _misspelt_keys(cfg: DictConfig) -> list[Finding]:
    """Returns findings for misspelt keys under a LazyConfig's `train`.

    A LazyCall rejects an unknown keyword by itself, but `train` is a plain dict.
    """
    train = value_at(cfg, "train")
    if not isinstance(train, DictConfig):
        return []
    real = [f"train.{name}" for name in (*lazy.TRAIN_DEFAULTS, "max_iter")]
    written = {f"train.{name!s}": value_at(cfg, f"train.{name!s}") for name in train}
    # A key counts as misspelt only if the real key is also set. Otherwise it is the user's own name for the setting.
    present = [key for key in real if written.get(key) is not None]
    config = {key: value for key, value in written.items() if key in present or key not in real}
    referred_to = _names_referred_to(cfg)
    config = {key: value for key, value in config.items() if key in real or key.split(".")[1] not in referred_to}
    return list(rules.check_keys(config, present, is_read))


def _names_referred_to(cfg: DictConfig) -> set[str]:
    """Returns the names in the config's interpolations, such as "seeds" for "${train.seeds[0]}"."""
    references = (each for _, value in lazy.leaves(cfg) for each in re.findall(r"\$\{[^}]*\}", str(value)))
    return {name for each in references for name in re.findall(r"\w+", each)}


def _misplaced_keys(cfg: DictConfig) -> list[Finding]:
    """Returns findings for LazyConfig keys that are set at the wrong level, where nothing reads them.

    It considers only values in a plain dict (the top level, `train` or `dataloader`) that no other key refers to.
    """
    leaves = dict(lazy.leaves(cfg))
    references = _names_referred_to(cfg)
    real = {f"train.{name}" for name in (*lazy.TRAIN_DEFAULTS, "max_iter")}
    in_plain_dicts = [key for key in leaves if key.rpartition(".")[0] in ("", "train", "dataloader")]
    own = [key for key in in_plain_dicts if key not in real and key.rpartition(".")[2] not in references]
    read = [key for key in leaves if key in real or re.match(r"(model|optimizer|lr_multiplier|dataloader\.\w+)\.", key)]
    config = {key: leaves[key] for key in (*read, *own) if leaves[key] is not None and "${" not in str(leaves[key])}
    return list(rules.check_levels(config, own, is_read))


def check_configured_rate(cfg: Any) -> list[Finding]:
    """Checks the learning rate in the config, for `d2-guard check`. A training run uses `ZooRateCheck` instead."""
    terms = terms_of(cfg)
    rate, batch = value_at(cfg, terms.learning_rate), value_at(cfg, terms.batch_size)
    is_sgd = not is_lazy(cfg) or lazy.target_at(cfg, "optimizer") is torch.optim.SGD
    model = value_at(cfg, "MODEL.META_ARCHITECTURE") or getattr(lazy.target_at(cfg, "model"), "__name__", "")
    return list(rules.check_learning_rate(model, rate, batch, terms)) if is_sgd and isinstance(batch, int) else []
