"""Runs the broadcast and all-reduce self-test as a standalone job, for `d2-guard doctor`."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from d2_ddp_guard.core import Settings, counted
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.replicas import check_replicas
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.runtime.boundary import Boundary

# The stall limit is short, since nothing here is slow and users often run this to investigate a hang.
_SETTINGS = Settings(report_after=0, abort_after=60)
TIMEOUT = timedelta(minutes=5)


def test_links() -> None:
    """Tests broadcast and all-reduce on the default process group. All ranks must call it.

    Raises GuardError with the cause of a failure. On success, rank 0 prints one line.
    """
    job, backend = Job(_SETTINGS, Comm.of(), None, Boundary()), dist.get_backend()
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
