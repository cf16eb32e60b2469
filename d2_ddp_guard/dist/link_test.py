"""The collective self-test as a job of its own, for `d2-guard doctor`."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.dist.job import Job
from d2_ddp_guard.dist.progress import Phase
from d2_ddp_guard.dist.replicas import check_replicas

# Nothing here is slow, and a hang is the fault that people come with.
_SETTINGS = Settings(report_after=0, abort_after=60)
TIMEOUT = timedelta(minutes=5)


def rehearse() -> None:
    """On every rank of a process group. Raises GuardError with the cause, or prints one line on rank 0."""
    job, backend = Job(_SETTINGS), dist.get_backend()
    job.progress.enter(Phase.BETWEEN_STEPS)
    try:
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        job.agree(check_replicas(torch.nn.Linear(1, 1, device=device), None, None))
        machines = len(set(job.ranks.gather(socket.gethostname())))
        job.close()
    except BaseException as error:
        raise job.fail(error) from None
    if job.ranks.rank == 0:
        print(
            f"ok      broadcast and all-reduce over {backend}: {job.ranks.size} ranks, {machines} host(s)", flush=True
        )
