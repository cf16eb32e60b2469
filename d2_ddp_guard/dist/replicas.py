"""What is checked before a model is wrapped, or before the first step of one that already is."""

import socket
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Finding
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.rules.agreement import compare
from d2_ddp_guard.dist.rules.devices import Placement, check_placements
from d2_ddp_guard.dist.selftest import self_test


def check_replicas(module: torch.nn.Module, device_ids: Sequence[Any] | None, process_group: Any) -> list[Finding]:
    """Collective, with the same result on every rank. Each check is only safe once those before it pass."""
    comm = Comm.of(process_group)
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    parameters = {name: each for name, each in module.named_parameters() if name not in ignored}
    if comm.size == 1 or any(isinstance(each, torch.nn.UninitializedParameter) for each in parameters.values()):
        return []
    mine = asdict(_placement(parameters, device_ids, process_group, comm.rank))
    facts = {f"parameter {name}": f"{list(each.shape)} {each.dtype}" for name, each in parameters.items()}
    facts |= {f"trainable {name}": str(each.requires_grad) for name, each in parameters.items()}
    facts |= {f"buffer {name}": "present" for name, _ in module.named_buffers() if name not in ignored}
    device = next((each.device for each in parameters.values()), torch.device("cpu"))
    return (
        check_placements([Placement(**each) for each in comm.gather(mine)])
        or compare(comm.group_by_value(facts))
        or compare(comm.group_by_value({"the order of parameters": list(parameters)}))
        or self_test(process_group, device, comm)
    )


def _placement(
    parameters: dict[str, Any], device_ids: Sequence[Any] | None, process_group: Any, rank: int
) -> Placement:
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
    return Placement(rank, socket.gethostname(), backend, named, wrapped_for, uuid and str(uuid))
