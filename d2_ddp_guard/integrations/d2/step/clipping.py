"""detectron2's clipping by value crashes on a parameter with no gradient, so the optimizer is not shown those."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from d2_ddp_guard.integrations.d2.config.access import value_at


def clips_by_value(cfg: Any) -> bool:
    clipping = value_at(cfg, "SOLVER.CLIP_GRADIENTS") or {}
    return bool(clipping.get("ENABLED")) and clipping.get("CLIP_TYPE") == "value"


@contextmanager
def unused_hidden(optimizer: Any) -> Iterator[None]:
    """Optimizers skip such parameters anyway, so the update is the same."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    for group, parameters in groups:
        group["params"] = [parameter for parameter in parameters if parameter.grad is not None]
    try:
        yield
    finally:
        for group, parameters in groups:
            group["params"] = parameters
