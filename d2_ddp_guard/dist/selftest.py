"""Sends known patterns through the training group, and sees whether they arrive."""

from typing import Any

import torch
import torch.distributed as dist

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.rules.devices import corrupt_collectives

# NCCL moves small and large messages in different ways.
_LENGTHS = (64, 1 << 20)


def self_test(process_group: Any, device: torch.device, ranks: Comm) -> list[Finding]:
    """Collective. The verdict travels over the guard's own group, and is the same on every rank."""
    position, wrong = ranks.members.index(ranks.rank), []
    for length in _LENGTHS:
        # Small whole numbers: their float sum is exact in any order.
        pattern = (torch.arange(length, device="cpu") % 251 + 1).float()
        for source in dict.fromkeys((ranks.members[0], ranks.members[-1])):
            sent = (pattern if source == ranks.rank else torch.zeros_like(pattern)).to(device, copy=True)
            dist.broadcast(sent, source, group=process_group)
            wrong += _compare(sent, pattern, f"broadcast from rank {source}")
        summed = (pattern * (position % 4 + 1)).to(device)
        dist.all_reduce(summed, group=process_group)
        wrong += _compare(summed, pattern * sum(each % 4 + 1 for each in range(ranks.size)), "all-reduce")
    if not ranks.vote([bool(wrong)]).result()[0]:
        return []
    return corrupt_collectives(
        dict(zip(ranks.members, ranks.gather(wrong), strict=True)), dist.get_backend(process_group)
    )


def _compare(received: torch.Tensor, expected: torch.Tensor, operation: str) -> list[str]:
    count = int((received.cpu() != expected).sum())
    return [f"{operation}: {count:,} of {len(expected):,} values are wrong"] if count else []
