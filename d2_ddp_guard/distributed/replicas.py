"""Checks the ranks' model replicas before DDP wraps them, or before the first step if they are already wrapped."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from d2_ddp_guard.core import Finding, errors_in
from d2_ddp_guard.distributed.collectives import collective_log
from d2_ddp_guard.distributed.rules.agreement import compare
from d2_ddp_guard.distributed.rules.devices import Placement, check_placements, corrupt_collectives
from d2_ddp_guard.distributed.transport.comm import Comm

# NCCL moves small and large messages in different ways.
_LENGTHS = (64, 1 << 20)


def check_replicas(
    module: torch.nn.Module,
    device_ids: Sequence[Any] | None,
    process_group: Any,
    *,
    is_wrapped: bool = False,
    broadcasts_buffers: bool = True,
) -> list[Finding]:
    """Checks that the ranks' devices and parameters match, and that collectives deliver the right values.

    All ranks must call it, and all get the same findings. It stops at the first check with an error, since the later
    checks are then unsafe to run.

    Tensors that DDP will not send may differ: buffers that it does not broadcast, and frozen parameters once the model
    `is_wrapped`, such as those of an EMA copy that one rank adds.
    """
    comm = Comm.of(process_group)
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    parameters = {name: each for name, each in module.named_parameters() if name not in ignored}
    if comm.size == 1 or any(isinstance(each, torch.nn.UninitializedParameter) for each in parameters.values()):
        return []
    parameters = {name: each for name, each in parameters.items() if each.requires_grad or not is_wrapped}
    mine = asdict(_placement(parameters, device_ids, process_group, comm.rank))
    kind = "trainable parameter" if is_wrapped else "parameter"
    facts = {f"{kind} {name}": f"{list(each.shape)} {each.dtype}" for name, each in parameters.items()}
    facts |= {f"trainable {name}": str(each.requires_grad) for name, each in parameters.items() if not is_wrapped}
    if broadcasts_buffers:
        facts |= {f"buffer {name}": "present" for name, _ in module.named_buffers() if name not in ignored}
    device = next((each.device for each in parameters.values()), torch.device("cpu"))
    checks: list[Callable[[], list[Finding]]] = [
        lambda: comm.gather_broadcast(
            mine, lambda told: check_placements([Placement(**each) for each in told.values()])
        ),
        lambda: comm.compare(facts, compare),
        lambda: comm.compare({"the order of parameters": list(parameters)}, compare),
        lambda: _self_test(process_group, device, comm),
    ]
    findings: list[Finding] = []
    for check in checks:
        if errors_in(findings := findings + check()):
            break
    return findings


def _placement(
    parameters: dict[str, Any], device_ids: Sequence[Any] | None, process_group: Any, rank: int
) -> Placement:
    """Returns the host, the backend and the devices of this rank's parameters."""
    devices: dict[torch.device, str] = {}
    for name, parameter in parameters.items():
        devices.setdefault(parameter.device, name)
    first = next(iter(devices), torch.device("cpu"))
    wrapped_for = None
    if device_ids:
        index = device_ids[0] if isinstance(device_ids[0], int) else torch.device(device_ids[0]).index
        wrapped_for = str(first) if index is None else f"{first.type.replace('cpu', 'cuda')}:{index}"
    uuid = getattr(torch.cuda.get_device_properties(first), "uuid", None) if first.type == "cuda" else None
    backend = str(dist.get_backend(process_group))
    named = {str(device): name for device, name in devices.items()}
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0"
    return Placement(rank, socket.gethostname(), backend, named, wrapped_for, uuid and str(uuid), may_share)


def _self_test(process_group: Any, device: torch.device, comm: Comm) -> list[Finding]:
    """Broadcasts and all-reduces known patterns on the training process group, and reports wrong values.

    All ranks must call it. The results are exchanged over the guard's own connections, not the group under test.
    """
    position, results = comm.members.index(comm.rank), []
    # A rank whose guard failed between these collectives would leave the others stuck in the training group. So the
    # ranks meet first, and none of the guard's functions is called until the last collective has ended.
    comm.any(False)
    for length in _LENGTHS:
        # Small whole numbers: their float sum is exact in any order.
        pattern = torch.arange(1, 252, device="cpu").float().repeat(length // 251 + 1)[:length]
        for source in dict.fromkeys((comm.members[0], comm.members[-1])):
            sent = (pattern if source == comm.rank else torch.zeros_like(pattern)).to(device, copy=True)
            dist.broadcast(sent, source, group=process_group)
            results.append((sent, pattern, f"broadcast from rank {source}"))
        summed = (pattern * (position % 4 + 1)).to(device)
        dist.all_reduce(summed, group=process_group)
        results.append((summed, pattern * sum([each % 4 + 1 for each in range(comm.size)]), "all-reduce"))
    collective_log.count_from_here(process_group or dist.group.WORLD)  # messages may have gone by unlogged
    # A view holds its base as gloo does, from outside Python.
    comm.keep([received[:0] for received, _, _ in results if received.is_cpu])
    wrong = [line for each in results for line in _compare(*each)]
    if not comm.any(wrong):
        return []
    return comm.gather_broadcast(wrong, lambda told: [corrupt_collectives(told, dist.get_backend(process_group))])


def _compare(received: torch.Tensor, expected: torch.Tensor, operation: str) -> list[str]:
    count = int(np.count_nonzero(received.cpu().numpy() != expected.numpy()))
    return [f"{operation}: {count:,} of {len(expected):,} values are wrong"] if count else []
