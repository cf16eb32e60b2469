"""Replaces detectron2's `launch` with one that also supports CPU ranks and torchrun."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

from detectron2.utils import comm

from d2_ddp_guard.distributed.launch import ranks_on_this_machine, run_on_ranks
from d2_ddp_guard.integrations.d2 import private


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: timedelta = timedelta(minutes=30),
    *,
    backend: str | None = None,
) -> None:
    """Calls `main_func(*args)` on every rank. The arguments are those of `detectron2.engine.launch`.

    Under torchrun, its ranks are used and the counts here are ignored. When the guard stops the ranks,
    this raises one `GuardError` with the cause.

    Args:
        backend: "nccl" or "gloo". The default is NCCL where CUDA is available.
    """
    count = ranks_on_this_machine(num_gpus_per_machine)
    main = partial(_main_of_rank, main_func, args, count)
    run_on_ranks(
        main, count, machines=num_machines, machine_rank=machine_rank, url=dist_url, timeout=timeout, backend=backend
    )


def _main_of_rank(main_func: Callable[..., Any], args: Sequence[Any], per_machine: int) -> None:
    if comm.get_world_size() > 1:
        private.create_local_group(per_machine)
        comm.synchronize()
    with private.cpu_ranks_allowed():
        main_func(*args)
