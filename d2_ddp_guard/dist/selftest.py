"""Sends known patterns through the training group, and sees whether they arrive."""

from typing import Any

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Finding
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.rules.devices import corrupt_collectives

# NCCL moves small and large messages in different ways.
_LENGTHS = (64, 1 << 20)


def self_test(process_group: Any, device: torch.device, comm: Comm) -> list[Finding]:
    """Collective. The verdict travels over the guard's own group, and is the same on every rank."""
    position, wrong = comm.members.index(comm.rank), []
    for length in _LENGTHS:
        # Small whole numbers: their float sum is exact in any order.
        pattern = (torch.arange(length, device="cpu") % 251 + 1).float()
        for source in dict.fromkeys((comm.members[0], comm.members[-1])):
            sent = (pattern if source == comm.rank else torch.zeros_like(pattern)).to(device, copy=True)
            dist.broadcast(_kept(sent, comm), source, group=process_group)
            wrong += _compare(sent, pattern, f"broadcast from rank {source}")
        summed = (pattern * (position % 4 + 1)).to(device)
        dist.all_reduce(_kept(summed, comm), group=process_group)
        wrong += _compare(summed, pattern * sum(each % 4 + 1 for each in range(comm.size)), "all-reduce")
    if not comm.any(wrong):
        return []
    return corrupt_collectives(
        dict(zip(comm.members, comm.gather(wrong), strict=True)), dist.get_backend(process_group)
    )


def _kept(tensor: torch.Tensor, comm: Comm) -> torch.Tensor:
    if tensor.is_cpu:
        comm.keep(tensor[:0])  # a view holds its base as gloo does, from outside Python
    return tensor


def _compare(received: torch.Tensor, expected: torch.Tensor, operation: str) -> list[str]:
    count = int((received.cpu() != expected).sum())
    return [f"{operation}: {count:,} of {len(expected):,} values are wrong"] if count else []
