"""For a rank on a GPU, real or simulated: its place in the job, and the faults that only a device has."""

import contextlib
import os
import socket
import sys
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

_CYCLES_A_SECOND = 2e9
_READ = "called a synchronizing CUDA operation"


def place(rank):
    """Sets what torchrun would. With too few GPUs, each rank poses as a machine: NCCL then lets them share one."""
    size = int(os.environ["WORLD_SIZE"])
    if torch.cuda.device_count() >= size:
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    else:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"machine{rank}")
        socket.gethostname = lambda: f"machine{rank}"
    return int(os.environ["LOCAL_RANK"])


def join(rank, backend="nccl", timeout=120):
    """Moves to this rank's GPU, and joins the others. With no `backend` there is no process group."""
    torch.cuda.set_device(place(rank))
    torch.backends.cudnn.deterministic = True
    if backend:
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout))


def keep_busy(seconds):
    """The host runs ahead of the device for about so long, as it does in a large model."""
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


def fail_an_assert():
    torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]


def access_illegally():
    device = torch.device("cuda", torch.cuda.current_device())
    nowhere = torch._C._construct_storage_from_data_pointer(4096, device, 64)
    torch.empty(0, device=device).set_(nowhere).add_(1)


@contextlib.contextmanager
def memory_full():
    """Any allocation fails. Only this process's own share shrinks, and what its cache has free is used up."""
    ballast = []
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    for size in (1 << 21, 1 << 16, 1):
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def reads():
    """Gives a list that ends up with the place of each call in which the host waited for the device."""
    places = []
    with warnings.catch_warnings(record=True) as caught, _native_output() as lines:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places += [f"{each.filename}:{each.lineno}" for each in caught if _READ in str(each.message)]
    places += ["outside Python" for line in lines if _READ in line]


@contextlib.contextmanager
def _native_output():
    """Warnings from a backward pass's callbacks bypass Python's."""
    lines, kept = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            file.seek(0)
            lines += file
            sys.stderr.writelines(line for line in lines if _READ not in line)
