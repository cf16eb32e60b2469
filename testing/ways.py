"""A small model, and its loop in each of the ways in which a plain script meets the guard."""

import torch
import torch.distributed as dist
from torch import nn

from d2_ddp_guard import Guard, install
from testing.scripts import NoGuard

STOCK, GUARD, INSTALLED = "stock", "Guard", "install"
WAYS = (GUARD, INSTALLED)
RULE_FOR_NAN = {GUARD: "gradient-not-finite", INSTALLED: "loss-not-finite"}
"""`fit` does not tell a `Guard` its loss, whereas `install()` sees it in backward."""


def prepare(way, **settings):
    """Returns a function that gives a model its guard, or a stand-in that does nothing."""
    if way == INSTALLED:
        install(output_dir="out", **settings)
    torch.manual_seed(0)
    return lambda model: Guard(model, output_dir="out", **settings) if way == GUARD else NoGuard()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)


def wrapped(net):
    return nn.parallel.DistributedDataParallel(net) if dist.is_initialized() else net


def batches(count, nan_at=None):
    """Each rank has its own. Only the last rank's are spoilt."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    inputs = torch.randn(count, 6, 4, generator=torch.Generator().manual_seed(rank))
    if nan_at is not None and rank == size - 1:
        inputs[nan_at] = torch.nan
    return list(inputs)


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def fit(model, loader, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05)
    for x in loader:
        optimizer.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
    return weights(model)


def weights(model):
    return [each.detach().numpy().tobytes() for each in model.parameters()]
