"""Evaluates a model with a LazyConfig's `dataloader.test` and `dataloader.evaluator`."""

from functools import partial
from typing import Any

import torch
from detectron2.config import instantiate
from detectron2.engine.hooks import EvalHook
from detectron2.evaluation import inference_on_dataset, print_csv_format
from omegaconf import DictConfig, ListConfig

from d2_ddp_guard.integrations.d2.config import lazy, value_at


class LazyEvalHook(EvalHook):
    """An `EvalHook` that calls `evaluate`. The guard knows what it does, so it can rehearse it before training."""

    def __init__(self, cfg: DictConfig, model: torch.nn.Module) -> None:
        super().__init__(cfg.train.eval_period, partial(evaluate, cfg, model))


def has_evaluator(cfg: DictConfig) -> bool:
    return value_at(cfg, "dataloader.evaluator") is not None


def evaluate(cfg: DictConfig, model: torch.nn.Module) -> Any:
    if not has_evaluator(cfg):
        return None
    results = inference_on_dataset(model, instantiate(cfg.dataloader.test), build_evaluator(cfg))
    print_csv_format(results)
    return results


def build_evaluator(cfg: DictConfig, _dataset_name: str = "") -> Any:
    evaluator = instantiate(cfg.dataloader.evaluator)
    return list(evaluator) if isinstance(evaluator, ListConfig) else evaluator


def sets_to_rehearse(cfg: DictConfig) -> list[str]:
    """Returns the name of the test set whose evaluation can be rehearsed, in a list, or else an empty list.

    That needs an evaluator, the stock loader and a single dataset. Several datasets share one evaluator, which may
    score any of them.
    """
    names = lazy.dataset_names(cfg, "test")
    return names if has_evaluator(cfg) and lazy.has_stock_loader(cfg, "test") and len(names) == 1 else []
