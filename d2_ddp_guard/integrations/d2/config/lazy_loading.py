"""Loads a LazyConfig and applies overrides. It rejects a misspelt key, which detectron2 would silently create."""

import builtins
import difflib
import inspect
import os
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from detectron2.config import LazyConfig
from detectron2.engine import hooks
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.core import Settings, SettingsError, UsageError, did_you_mean, first_line
from d2_ddp_guard.integrations.d2.config import guard_node, lazy, value_at

# Plain dicts that the training script passes as keyword arguments to these classes.
_KEYWORDS_OF = {"train.ddp": DistributedDataParallel, "train.checkpointer": hooks.PeriodicCheckpointer}
_ALSO_READ = {"train": ["max_iter"], "train.ddp": ["fp16_compression"]}
_ABSENT = object()


def is_lazy_file(path: str) -> bool:
    """True if `path` is a LazyConfig: a Python file, or the YAML file that a LazyConfig run has saved."""
    if path.endswith(".py"):
        return True
    with suppress(OSError), open(path, "rb") as file:
        return re.search(rb"\b_target_:", file.read()) is not None
    return False


def load_lazy_config(path: str, overrides: Sequence[str] = ()) -> DictConfig:
    """Returns the LazyConfig at `path` with the key=value `overrides` applied. Raises UsageError on bad input.

    The result has defaults for the missing keys under `train`, and all guard settings, nested, under `guard`.
    """
    cfg = _read(path)
    if isinstance(cfg.get("train"), DictConfig):
        for key, default in lazy.TRAIN_DEFAULTS.items():
            cfg.train.setdefault(key, default)
    try:
        settings = Settings().updated(guard_node(cfg) or {}, str.lower)
    except SettingsError as error:
        raise UsageError(f"cannot use {path}: {error}") from None
    if flags := [word for word in overrides if word.startswith("--")]:
        raise UsageError(f"{flags[0]} must come before the key=value overrides")
    cfg.pop("GUARD", None)
    cfg.guard = _in_lower_case(settings.as_node())  # set now, so that these keys can be suggested for a typo
    changes = DictConfig({})
    for word in overrides:
        if "=" not in word:
            raise UsageError(f"a LazyConfig takes overrides as key=value, such as train.max_iter=100, and not: {word}")
        key, _, value = word.partition("=")
        if key.lstrip("+").lower().partition(".")[0] == "guard":  # findings name these keys in capitals
            _apply(changes, key.lstrip("+").lower(), value)
        else:
            _override(cfg, key, value)
    try:
        cfg.guard = _in_lower_case(settings.updated(guard_node(changes) or {}, str.lower).as_node())
    except SettingsError as error:
        raise UsageError(str(error)) from None
    return cfg


def _read(path: str) -> DictConfig:
    if not os.path.isfile(path):
        raise UsageError(f"--config-file {path}: no such file")
    usual_import = builtins.__import__
    try:
        cfg = LazyConfig.load(path)
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, SyntaxError) else error
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        where = f"line {lines[-1]}: " if lines else ""
        what = f"{cause.msg} in line {cause.lineno}" if isinstance(cause, SyntaxError) else first_line(cause)
        raise UsageError(f"cannot use {path}: {where}{type(cause).__name__}: {what}") from None
    finally:
        builtins.__import__ = usual_import  # not a patch: detectron2 leaves its own in place after an error
    if not isinstance(cfg, DictConfig) or value_at(cfg, "model._target_") is None:
        raise UsageError(f"cannot use {path}: it defines no `model` that is a LazyCall")
    return cfg


def _override(cfg: DictConfig, key: str, value: str) -> None:
    """Applies one override, and raises UsageError if nothing would read the key or the value has the wrong type.

    As in Hydra, a plus before the key says that it is meant to be new.
    """
    old = _select(cfg, key)
    if old is _ABSENT and not key.startswith("+") and (problem := _why_unread(cfg, key)):
        raise UsageError(f"cannot set {key} to {value}: {problem}")
    _apply(cfg, key, value)
    new = _select(cfg, key)
    is_word = isinstance(new, str) and not new.startswith("${")
    if is_word and isinstance(old, (bool, int, float, ListConfig)) and not key.endswith(".names"):
        raise UsageError(f"cannot set {key} to {value}: it takes a value like {str(old).replace(' ', '')}")


def _apply(cfg: DictConfig, key: str, value: str) -> None:
    try:
        LazyConfig.apply_overrides(cfg, [f"{key}={value}"])
    except Exception as error:
        is_syntax = type(error).__name__ == "OverrideParseException"
        hint = f"""; write a list as [a,b], and quote other text twice, as in {key}='"a (b)"'""" if is_syntax else ""
        raise UsageError(f"cannot set {key} to {value}: {first_line(error)}{hint}") from None


def _select(cfg: DictConfig, key: str) -> Any:
    try:
        return OmegaConf.select(cfg, key, default=_ABSENT)
    except Exception:  # a reference that leads nowhere yet, or a key that `_apply` will refuse
        return None


def _why_unread(cfg: DictConfig, key: str) -> str | None:
    """Returns an error message for a `key` that the config lacks, or None if something may read that key."""
    section, _, name = key.rpartition(".")
    parent = _select(cfg, section) if section else cfg
    if isinstance(parent, DictConfig):
        keywords, takes_any = _keywords_of(lazy.target_at(parent, "") or _KEYWORDS_OF.get(section))
        names = [*map(str, parent), *keywords, *_ALSO_READ.get(section, ())]
        if takes_any or name in names or f"${{{key}}}" in str(list(lazy.leaves(cfg))):
            return None
        meant = difflib.get_close_matches(name.lower(), names, n=1)
        elsewhere = [each for each, _ in lazy.leaves(cfg) if each.endswith(f".{name}")]
        elsewhere = [each for each in elsewhere if not each.startswith("guard.")]
        meant = elsewhere[:3] or [key.removesuffix(name) + each for each in meant]
        nearest = f"; did you mean {' or '.join(meant)}?" if meant else ""
    else:
        nearest = did_you_mean(key.lower(), dict(lazy.leaves(cfg)))
    return f"there is no key {key}{nearest or f'; to add it, write +{key}'}"


def _keywords_of(target: Any) -> tuple[list[str], bool]:
    """Returns the parameter names of `target`, and whether it may accept other keywords.

    A class that takes **kwargs is assumed to pass them to its base class, whose parameters are included.
    """
    if target is None:
        return [], False
    is_class = isinstance(target, type)
    chain = [vars(each)["__init__"] for each in target.__mro__[:-1] if "__init__" in vars(each)] if is_class else []
    names: list[str] = []
    is_stock = True
    for function in chain or [target]:
        try:
            parameters = inspect.signature(function).parameters
        except (TypeError, ValueError):
            break
        names += [name for name, each in parameters.items() if each.kind is not each.VAR_KEYWORD and name != "self"]
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return names, not is_stock
        # The user's own class may take keywords out of **kwargs before it passes them on.
        is_stock &= str(getattr(function, "__module__", "")).startswith("detectron2.modeling.")
    return names, True


def _in_lower_case(node: Any) -> Any:
    return {key.lower(): _in_lower_case(value) for key, value in node.items()} if isinstance(node, Mapping) else node
