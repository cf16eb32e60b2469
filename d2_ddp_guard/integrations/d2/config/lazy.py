"""Reads a LazyConfig that is laid out as detectron2's own are. Nothing here builds or changes any of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from detectron2 import data
from detectron2.utils.registry import locate
from omegaconf import ListConfig, OmegaConf

from d2_ddp_guard.integrations.d2.config import value_at

TRAIN_DEFAULTS: Mapping[str, Any] = {
    "output_dir": "./output",
    "init_checkpoint": "",
    "device": "cuda",
    "seed": -1,
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
    "checkpointer": {"period": 5000},
    "eval_period": 0,
    "log_period": 20,
    "cudnn_benchmark": False,
    "float32_precision": "",
}
"""The values that the training script uses for keys under `train` that a config leaves out."""

_LOADERS = {"train": data.build_detection_train_loader, "test": data.build_detection_test_loader}


def target_at(cfg: Any, key: str) -> Any:
    """Returns the callable of the LazyCall at `key`, or None if there is none. The empty key means `cfg` itself."""
    target = value_at(cfg, f"{key}._target_".lstrip("."))
    try:
        return locate(target) if isinstance(target, str) else target
    except (ImportError, AttributeError, ValueError):
        return None


def dataset_names(cfg: Any, split: str) -> list[str]:
    """Returns the dataset names of the loader for `split`, which is "train" or "test".

    The list is empty unless `get_detection_dataset_dicts` loads them, since another function may return other records
    under the same names.
    """
    key = f"dataloader.{split}.dataset"
    names = value_at(cfg, f"{key}.names") if target_at(cfg, key) is data.get_detection_dataset_dicts else None
    names = list(names) if isinstance(names, (ListConfig, list, tuple)) else [names]
    return names if all(isinstance(name, str) for name in names) else []


def has_stock_loader(cfg: Any, split: str) -> bool:
    """True if only detectron2's own loader and mapper handle the records of `split`, without recomputing boxes."""
    key = f"dataloader.{split}"
    is_stock = target_at(cfg, key) is _LOADERS[split] and target_at(cfg, f"{key}.mapper") is data.DatasetMapper
    return is_stock and bool(dataset_names(cfg, split)) and not value_at(cfg, f"{key}.mapper.recompute_boxes")


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields (dotted key, value) for each leaf of a LazyConfig.

    Interpolations are left as written, since a resolver may run code. Objects are replaced by their names.
    """
    node = node if key else OmegaConf.to_container(node, resolve=False)
    is_list = isinstance(node, (list, tuple))
    if isinstance(node, Mapping) or (is_list and any(isinstance(each, Mapping) for each in node)):
        for name, value in enumerate(node) if is_list else node.items():
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, _described(node)


def _described(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_described(each) for each in value]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    # Not its repr, which may hold a device or an address, nor its module, whose name is random for a config file.
    return getattr(value, "__qualname__", type(value).__qualname__)
