"""The smallest training loop, with a guard or with a stand-in that does nothing."""

import contextlib

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import Guard


class NoGuard(contextlib.nullcontext):
    steps = staticmethod(iter)
    paused = contextlib.nullcontext

    def after_backward(self, *_):
        pass


class Loop:
    def __init__(self, guarded=True, *, group=None, wrapped=True, **settings):
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 1)
        wrapped = wrapped and dist.is_initialized()
        self.model = DistributedDataParallel(self.net, process_group=group) if wrapped else self.net
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.05)
        self.guard = Guard(self.model, output_dir="out", **settings) if guarded else NoGuard()
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)

    def backward(self, factor=1.0):
        loss = self.model(torch.randn(5, 4) * factor).square().mean()
        loss.backward()
        self.guard.after_backward(loss)
        return loss

    def step(self):
        self.optimizer.zero_grad()
        self.backward()
        self.optimizer.step()

    def train(self, steps=3):
        for _ in self.guard.steps(range(steps)):
            self.step()
        return self.weights

    @property
    def weights(self):
        return self.net.weight.tolist()
