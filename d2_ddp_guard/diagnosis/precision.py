"""Makes autocast use bfloat16 or float32 wherever code asks it for float16, around the model or inside it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import patches, registry
from d2_ddp_guard.runtime.objects import replaced
from d2_ddp_guard.step.calls import autocast_type

FLOAT16, BFLOAT16, FLOAT32 = "float16", "bfloat16", "float32"


@contextmanager
def float16_as(precision: str, device: torch.device) -> Iterator[list[bool]]:
    """Gives this thread `precision` in place of float16 autocast. The yielded list is empty until some code has asked.

    An outer autocast would not do, since Lightning and accelerate enter their own inside the call that the guard sees.
    """
    asked, thread, stock = list[bool](), threading.get_ident(), torch.autocast.__enter__

    @torch_private.never_compiled
    def enter(region: torch.autocast) -> Any:
        if thread != threading.get_ident() or not torch_private.asks_for_float16(region):
            return stock(region)
        asked.append(True)
        with replaced(region, **torch_private.autocast_fields(precision)):
            return stock(region)

    is_active = autocast_type(device.type) is torch.float16
    torch.clear_autocast_cache()  # it holds each weight's cast, whatever its dtype
    try:
        with (
            registry.replacing(patches.WIDER_AUTOCAST, torch.autocast, __enter__=enter),
            torch.autocast(device.type, torch.float16) if is_active else nullcontext(),
        ):
            yield asked
    finally:
        torch.clear_autocast_cache()
