"""The models and data of a plain loop."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class OutOfMemory(RuntimeError):
    pass


class OwnDDP(DistributedDataParallel):
    pass


class Net(nn.Module):
    def __init__(self, has):
        super().__init__()
        norm = nn.BatchNorm1d(8) if has("batch_norm") else nn.Identity()
        self.stem = nn.Sequential(nn.Linear(4, 8), norm, nn.Tanh(), nn.Dropout(0.2 * has("dropout")))
        self.middle, self.branch, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.checkpointing, self.returns_losses = has("checkpointing"), has("loss_dict")

    def forward(self, x, y=None, skip=False, fail=False):
        x = self.stem(x)
        if fail:
            raise OutOfMemory("out of memory")
        x = checkpoint(self.middle, x, use_reentrant=False) if self.checkpointing else self.middle(x)
        x = self.head(x if skip else x + self.branch(x.tanh())).float()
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
