"""Imports torch, and detectron2 if it is there, once; then forks each job's ranks.

A forked rank runs at the top level of this script, so it ends as a real script does: through the excepthook and
atexit. No launcher watches over it. Taking the interpreter apart costs more than most tests do, so a job may
leave that out.
"""

import atexit
import contextlib
import gc
import importlib
import importlib.util
import json
import os
import pickle
import pkgutil
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

ending = {"status": None}


@atexit.register  # before any other, so that it runs last
def leave_at_once():
    is_called_by_python = sys._getframe().f_back is None
    if ending["status"] is not None and is_called_by_python:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(ending["status"])


import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed as dist  # noqa: E402

HAS_DETECTRON2 = importlib.util.find_spec("detectron2") is not None
if HAS_DETECTRON2:
    from d2_ddp_guard.integrations.d2 import private


def import_all(package):
    module = importlib.import_module(package)
    for each in pkgutil.iter_modules(getattr(module, "__path__", []), f"{package}."):
        import_all(each.name)


def serve():
    """Returns only in a forked rank."""
    for line in sys.stdin:
        job = json.loads(line)
        pids = []
        for rank in range(job["size"]):
            pids.append(os.fork())
            if not pids[-1]:
                return job, rank
        print(json.dumps(reap(pids, job)), flush=True)
    os._exit(0)


def reap(pids, job):
    codes, deadline = {}, time.monotonic() + job["deadline"]
    while set(range(len(pids))) - set(job["frozen"]) - set(codes) and time.monotonic() < deadline:
        time.sleep(0.01)
        for rank, pid in enumerate(pids):
            if rank not in codes and (status := os.waitpid(pid, os.WNOHANG))[0]:
                codes[rank] = os.waitstatus_to_exitcode(status[1])
    for rank, pid in enumerate(pids):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        if rank not in codes:
            os.waitpid(pid, 0)
    return [codes.get(rank) for rank in range(len(pids))]


def become(job, rank):
    folder = Path(job["folder"])
    os.setpgid(0, 0)
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(f"output{0 if job['one_terminal'] else rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(1)
    if not job["joined"]:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job["port"]))
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(job["size"]))
    elif job["size"] > 1:
        url = f"tcp://127.0.0.1:{job['port']}"
        dist.init_process_group(
            "gloo", init_method=url, rank=rank, world_size=job["size"], timeout=timedelta(minutes=5)
        )
        if HAS_DETECTRON2:
            private.create_local_group(job["size"])
    function = getattr(importlib.import_module(job["module"]), job["function"])
    arguments, keywords = pickle.loads((folder / "arguments.pickle").read_bytes())
    with private.cpu_ranks_allowed() if HAS_DETECTRON2 else contextlib.nullcontext():
        result = function(rank, *arguments, **keywords)
    (folder / f"result{rank}.pickle").write_bytes(pickle.dumps(result))
    if dist.is_initialized() and job["size"] > 1 and job["leave_together"]:
        dist.barrier()
        if not job["shuts_down"]:  # on torch 2.1 the group's destructor can wait for a thread that needs the GIL
            job["group"] = dist.group.WORLD
        dist.destroy_process_group()


for name in ("core", "stored", "data", "distributed", "ddp", "step", "diagnosis", "engine", "integrations.auto", "cli"):
    import_all(f"d2_ddp_guard.{name}")
if HAS_DETECTRON2:
    import_all("d2_ddp_guard.integrations.d2")
for name in ["pytest", "numpy.ma", "PIL.JpegImagePlugin", *["testing.detectors"] * HAS_DETECTRON2, *sys.argv[1:]]:
    importlib.import_module(name)
gc.freeze()  # or each rank's collector would copy every page of the imports
job, rank = serve()
try:
    become(job, rank)
    ending["status"] = None if job["shuts_down"] else 0
except Exception:
    ending["status"] = None if job["shuts_down"] else 1
    raise
