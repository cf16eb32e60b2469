"""Starts ranks: on GPUs over NCCL, on CPUs over gloo, or under torchrun."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from d2_ddp_guard.dist import process
from d2_ddp_guard.dist.rules.devices import check_gpu_count
from d2_ddp_guard.dist.spawn import spawn


@dataclass(frozen=True)
class _Plan:
    main: Callable[[], object]
    ranks: range
    """Those of this machine."""
    world_size: int
    backend: str
    url: str
    timeout: timedelta


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def ranks_on_this_machine(asked: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else asked


def run_on_ranks(
    main: Callable[[], object],
    per_machine: int,
    *,
    machines: int = 1,
    machine_rank: int = 0,
    url: str | None = None,
    timeout: timedelta,
    backend: str | None = None,
) -> None:
    """Call `main` on every rank, inside a process group if there are several. torchrun's counts win over these."""
    backend = (backend or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
    per_machine = ranks_on_this_machine(per_machine)
    world_size = int(os.environ["WORLD_SIZE"]) if under_torchrun() else machines * per_machine
    if world_size <= 1:
        main()
        return
    if backend == "nccl" and (errors := check_gpu_count(per_machine, torch.cuda.device_count())):
        raise process.guard_error(errors)
    if under_torchrun():
        local_rank = int(os.environ["LOCAL_RANK"])
        first = int(os.environ["RANK"]) - local_rank
        _run_rank(local_rank, _Plan(main, range(first, first + per_machine), world_size, backend, "env://", timeout))
    else:
        ranks = range(machine_rank * per_machine, (machine_rank + 1) * per_machine)
        spawn(
            _run_rank, ranks, (_Plan(main, ranks, world_size, backend, _resolve(url, machines, machine_rank), timeout),)
        )


def _resolve(url: str | None, machines: int, machine_rank: int) -> str:
    if not 0 <= machine_rank < machines:
        raise ValueError(f"the machine rank is {machine_rank}, but must be from 0 to {machines - 1}")
    if url is None and "MASTER_ADDR" in os.environ:
        return "env://"
    if url not in (None, "auto"):
        return str(url)
    if machines > 1:
        raise ValueError("several machines need a dist URL: tcp://FIRST_MACHINE:PORT, the same on all of them")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def _run_rank(local_rank: int, plan: _Plan) -> None:
    if plan.backend == "nccl":
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:  # ranks that each take every core slow each other down
        torch.set_num_threads(max(1, torch.get_num_threads() // len(plan.ranks)))
    if not dist.is_initialized():
        rank = plan.ranks[local_rank]
        dist.init_process_group(plan.backend, plan.url, plan.timeout, world_size=plan.world_size, rank=rank)
    plan.main()
