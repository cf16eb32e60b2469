"""Builds the parts of a LazyConfig, and says which key is at fault when that fails."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from detectron2.config import instantiate
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from d2_ddp_guard.core import first_line, format_error
from d2_ddp_guard.data.rules.config import inconsistent
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.integrations.d2.trainer import explain_loading

# What a wrong argument raises. Memory or a network may fail under any config.
_REFUSALS = (TypeError, ValueError, AssertionError, LookupError, OmegaConfBaseException)


def build(cfg: DictConfig, key: str, guard: Guard | None, model: torch.nn.Module | None = None) -> Any:
    """An optimizer needs the `model`."""
    try:
        with _given(cfg[key], model):
            return instantiate(cfg[key])
    except _REFUSALS as error:
        if guard:
            what = f"{key} cannot be built: {first_line(error)}"
            fix = f"correct the argument under {key} that the end of this stack reads"
            guard.preflight.report([inconsistent(what, {}, [], fix, format_error(error))])
        raise


def failures_explained(guard: Guard | None, cfg: DictConfig) -> AbstractContextManager[None]:
    return guard.supervise(partial(explain_loading, cfg=cfg)) if guard else nullcontext()


@contextmanager
def _given(optimizer: Any, model: torch.nn.Module | None) -> Iterator[None]:
    """Only for the call, so that the config can still be copied, compared and stored."""
    if model is None:
        yield
        return
    optimizer.params.model = model
    try:
        yield
    finally:
        del optimizer.params.model
