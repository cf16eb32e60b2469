"""A plain loop on a GPU, with a place for each fault. `d2-guard replay --build` loads this file too."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from d2_ddp_guard import Guard, GuardedDDP

CLASSES = 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 8))
        self.middle, self.branch, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, CLASSES)
        self.is_checkpointed = False
        self.in_forward = lambda: None

    def forward(self, images, classes, counts, skips_branch=False):
        hidden = self.body(images)
        hidden = checkpoint(self.middle, hidden, use_reentrant=True) if self.is_checkpointed else self.middle(hidden)
        hidden = hidden if skips_branch else self.branch(hidden)
        self.in_forward()
        loss_class = nn.functional.cross_entropy(self.head(hidden), classes)
        return {"loss_class": loss_class, "loss_size": (hidden.float().square().mean(1) / counts).mean()}


def build():
    torch.manual_seed(0)
    return Net()


def batches(rank, steps):
    generator = torch.Generator().manual_seed(rank)
    for _ in range(steps):
        images, classes = torch.randn(4, 3, 8, 8, generator=generator), torch.arange(4) % CLASSES
        yield {"images": images, "classes": classes, "counts": torch.ones(4)}


class Loop:
    """A test overrides the methods that do nothing. `settings` are the guard's."""

    def __init__(self, *, guarded=True, precision=None, scale=1024.0, device="cuda", **settings):
        self.rank, self.step = dist.get_rank() if dist.is_initialized() else 0, None
        self.net = self.model = self.build().to(device)
        if dist.is_initialized():
            ids = [torch.cuda.current_device()]
            stock = {"find_unused_parameters": self.stock_finds_unused}
            self.model = GuardedDDP(self.net, ids) if guarded else DistributedDataParallel(self.net, ids, **stock)
        self.optimizer = torch.optim.SGD(self.net.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
        self.scaler = torch.amp.GradScaler(init_scale=scale, enabled=precision is torch.float16)
        scaler = self.scaler if self.scaler.is_enabled() else None
        self.guard = Guard(self.model, output_dir="out", scaler=scaler, **settings) if guarded else None
        self._precision, self._device = precision, device
        torch.manual_seed(self.rank)

    build = staticmethod(build)
    stock_finds_unused = False

    def at(self, step, rank=None):
        return self.step == step and rank in (None, self.rank)

    def batches(self, steps):
        return batches(self.rank, steps)

    def edit(self, batch):
        """Sees the batch on the host."""

    def after_backward(self):
        """Before the guard's."""

    def around_checks(self):
        return contextlib.nullcontext()

    def after_loop(self):
        """While the guard is still open."""

    def train(self, steps=5):
        """Returns the weights, the device's random state and the last loss scale."""
        with self.guard or contextlib.nullcontext():
            for batch in self.guard.steps(self.load(steps)) if self.guard else self.load(steps):
                self.take_step(batch)
            self.after_loop()
        weights = {name: each.cpu().numpy().tobytes() for name, each in self.net.state_dict().items()}
        random = torch.cuda.get_rng_state(self._device).numpy().tobytes()
        return SimpleNamespace(weights=weights, random=random, scale=self.scaler.get_scale())

    def take_step(self, batch):
        with torch.autocast("cuda", self._precision, self._precision is not None):
            losses = self.model(*batch.values())
        self.scaler.scale(sum(losses.values())).backward()
        self.after_backward()
        if self.guard:
            with self.around_checks():
                self.guard.after_backward(losses)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def load(self, steps):
        for step, batch in enumerate(self.batches(steps)):
            self.step = step
            self.edit(batch)
            yield {name: each.to(self._device) if torch.is_tensor(each) else each for name, each in batch.items()}
