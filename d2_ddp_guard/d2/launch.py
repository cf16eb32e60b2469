"""Starts ranks: on GPUs as detectron2 does, on CPUs over gloo, or under torchrun."""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.d2 import private
from d2_ddp_guard.ddp.rules.devices import check_gpu_count
from d2_ddp_guard.ddp.spawn import spawn

DEFAULT_TIMEOUT = timedelta(minutes=30)


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: timedelta = DEFAULT_TIMEOUT,
    *,
    backend: str | None = None,
) -> None:
    """Call `main_func(*args)` on every rank. The arguments are those of `detectron2.engine.launch`.

    Under torchrun, its ranks are used and the counts here are ignored. When the guard stops the ranks,
    this raises one `GuardError` with the cause.

    Args:
        backend: "nccl" or "gloo". The default is NCCL where CUDA is available.
    """
    backend = (backend or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
    terminal.install_excepthook()
    under_torchrun = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    if under_torchrun:
        num_gpus_per_machine, world_size = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    else:
        world_size = num_machines * num_gpus_per_machine
    if world_size <= 1:
        main_func(*args)
        return
    if backend == "nccl" and (errors := check_gpu_count(num_gpus_per_machine, torch.cuda.device_count())):
        raise GuardError(errors)
    if under_torchrun:
        local_rank = int(os.environ["LOCAL_RANK"])
        first, dist_url = int(os.environ["RANK"]) - local_rank, "env://"
    else:
        first, dist_url = machine_rank * num_gpus_per_machine, _resolve(dist_url, num_machines, machine_rank)
    ranks = range(first, first + num_gpus_per_machine)
    arguments = (main_func, args, ranks, world_size, backend, dist_url, timeout)
    if under_torchrun:
        _run_rank(local_rank, *arguments)
    else:
        spawn(_run_rank, ranks, arguments)


def _resolve(dist_url: str | None, num_machines: int, machine_rank: int) -> str:
    if not 0 <= machine_rank < num_machines:
        raise ValueError(f"the machine rank is {machine_rank}, but must be from 0 to {num_machines - 1}")
    if dist_url is None and "MASTER_ADDR" in os.environ:
        return "env://"
    if dist_url not in (None, "auto"):
        return str(dist_url)
    if num_machines > 1:
        raise ValueError("several machines need a dist URL: tcp://FIRST_MACHINE:PORT, the same on all of them")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def _run_rank(
    local_rank: int,
    main_func: Callable[..., Any],
    args: Sequence[Any],
    ranks: range,
    world_size: int,
    backend: str,
    dist_url: str,
    timeout: timedelta,
) -> None:
    if backend == "nccl":
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:  # ranks that each take every core slow each other down
        torch.set_num_threads(max(1, torch.get_num_threads() // len(ranks)))
    if not dist.is_initialized():
        dist.init_process_group(
            backend, init_method=dist_url, world_size=world_size, rank=ranks[local_rank], timeout=timeout
        )
    private.create_local_group(len(ranks))
    comm.synchronize()
    with private.cpu_ranks_allowed():
        main_func(*args)
