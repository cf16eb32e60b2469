"""A user's script with a plain loop: planted.py FAULT RANKS [MACHINES MACHINE_RANK URL]."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from d2_ddp_guard import Guard, GuardedDDP, launch


def main(fault):
    last = dist.get_rank() == dist.get_world_size() - 1
    if fault == "before the guard" and last:
        raise ValueError("the planted fault")
    model = GuardedDDP(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if fault == "endless" else {}
    loader = torch.utils.data.DataLoader(torch.ones(10_000 if fault == "endless" else 4, 2), **workers)
    guard = Guard(model, output_dir="out")
    for step, batch in enumerate(guard.steps(loader)):
        loss = model(batch).square().mean()
        if step == 2 and last:
            Path("running").touch()
            loss = loss * (float("nan") if fault == "nan" else 1)
            if fault == "raise":
                raise ValueError("the planted fault")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05 if fault == "endless" else 0)
        optimizer.zero_grad()
        loss.backward()
        guard.after_backward(loss)
        optimizer.step()
    print(f"rank {dist.get_rank()} finished", flush=True)


if __name__ == "__main__":
    fault, *counts = sys.argv[1:]
    launch(main, *map(int, counts[:3]), dist_url=counts[3] if counts[3:] else "auto", args=(fault,), backend="gloo")
