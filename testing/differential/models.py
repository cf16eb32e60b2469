"""The models and data of a plain loop."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class OutOfMemory(RuntimeError):
    pass


class OwnDDP(DistributedDataParallel):
    pass


class MendingSGD(torch.optim.SGD):
    def step(self, closure=None):
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            parameter.grad.copy_(parameter.grad.where(parameter.grad.isfinite(), 0))
        return super().step(closure)


class Loader:
    """One object for all epochs, which gives whatever batches it is handed."""

    def __iter__(self):
        return iter(self.batches)


class Net(nn.Module):
    def __init__(self, has):
        super().__init__()
        norm = nn.BatchNorm1d(8) if has("batch_norm") else nn.Identity()
        self.stem = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(0.2 * has("dropout")))
        self.middle, self.branch, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.prior = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf])) if has("masked_prior") else None
        self.turn = nn.Parameter(torch.ones(4, dtype=torch.cfloat)) if has("complex_weight") else None
        self.checkpointing, self.returns_losses = has("checkpointing"), has("loss_dict")

    def forward(self, x, y=None, skip=False, fail=False):
        x = self.stem(x)
        if fail:
            raise OutOfMemory("out of memory")
        x = checkpoint(self.middle, x, use_reentrant=False) if self.checkpointing else self.middle(x)
        x = self.head(x if skip else x + self.branch(x.tanh())).float()
        x = x if self.prior is None else x + self.prior.softmax(0)
        x = x if self.turn is None else (x * self.turn.conj()).real
        if self.returns_losses and y is not None:
            return {"fit": (x - y).square().mean(), "size": 0.1 * x.abs().mean()}
        return x


def batch():
    x = torch.randn(6, 4)
    return x, x.flip(1) / 2


def batches(count, has):
    """Drawn from the global random state as they are read, so that a guard which moved it would show."""
    if not has("data_loader"):
        return (batch() for _ in range(count))
    x = torch.randn(6 * count, 4)
    dataset = torch.utils.data.TensorDataset(x, x.flip(1) / 2)
    return torch.utils.data.DataLoader(dataset, 6, shuffle=True, num_workers=int(has("workers")))
