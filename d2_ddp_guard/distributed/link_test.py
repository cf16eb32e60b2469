"""The collective self-test as a job of its own, for `d2-guard doctor`."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Settings, counted
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.replicas import check_replicas
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.distributed.transport.comm import Comm

# Nothing here is slow, and a hang is the fault that people come with.
_SETTINGS = Settings(report_after=0, abort_after=60)
TIMEOUT = timedelta(minutes=5)


def test_links() -> None:
    """On every rank of a process group. Raises GuardError with the cause, or prints one line on rank 0."""
    job, backend = Job(_SETTINGS, Comm.of()), dist.get_backend()
    job.progress.enter(Phase.BETWEEN_STEPS)
    try:
        device = torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
        job.agree(check_replicas(torch.nn.Linear(1, 1, device=device), None, None))
        machines = job.comm.compare(socket.gethostname(), len)
        job.life.close()
    except BaseException as error:
        raise job.life.fail(error) from None
    if job.comm.rank == 0:
        extent = f"{job.comm.size} ranks on {counted(machines, 'machine')}"
        print(f"ok      broadcast and all-reduce over {backend}: {extent}", flush=True)
