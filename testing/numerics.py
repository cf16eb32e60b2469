"""A plain loop whose faults come with its data. `d2-guard replay --build` loads this file too."""

import contextlib

import torch
import torch.distributed as dist

from d2_ddp_guard import Guard, GuardedDDP

BAD_VALUES = {"gradient": 0.0, "loss": -1.0, "statistics": 1e30}


class Root(torch.nn.Module):
    def forward(self, hidden, offsets):
        return torch.sqrt(hidden * 0 + offsets)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.root = torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(1), Root()
        self.in_forward = lambda: None

    def forward(self, inputs, offsets):
        self.in_forward()
        hidden = self.first(inputs)
        normed = self.norm(offsets.abs()[:, None].expand(-1, 1, 2) * torch.tensor([1.0, -1.0]))
        rooted = self.root(hidden, offsets.clamp(max=1))
        return {"fit": hidden.square().mean() + normed.mean(), "root": rooted.mean()}


def build():
    torch.manual_seed(0)
    return Net()


def batches(rank, steps, fault, at):
    """On the last rank, row 2 of the steps `at` is bad."""
    generator = torch.Generator().manual_seed(rank)
    is_last = not dist.is_initialized() or rank == dist.get_world_size() - 1
    for step in range(steps):
        offsets = torch.ones(4, 1)
        if fault and step in at and is_last:
            offsets[2] = BAD_VALUES[fault]
        yield torch.randn(4, 3, generator=generator), offsets


def train(rank, fault, at=(2,), steps=5, *, every=1, scale=None, fused=False, prepare=None, ddp=None, **settings):
    """With `every` above 1, gradients are accumulated. Returns the model's state and the optimizer's."""
    net = build()
    model = GuardedDDP(net, broadcast_buffers=False, **(ddp or {})) if dist.is_initialized() else net
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01, **({"fused": True} if fused else {}))
    scaler = torch.amp.GradScaler("cpu", init_scale=scale) if scale else None
    with Guard(model, **{"output_dir": "out", "scaler": scaler, **settings}) as guard:
        if prepare:
            prepare(guard, model)
        for step, batch in enumerate(guard.steps(batches(rank, steps, fault, at))):
            updates = step % every == every - 1
            with model.no_sync() if model is not net and not updates else contextlib.nullcontext():
                losses = model(*batch)
                total = sum(losses.values())
                (scaler.scale(total) if scaler else total).backward()
            guard.after_backward(losses)
            if updates:
                (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
                optimizer.zero_grad()
    state = {f"{at} {key}": each for at, values in enumerate(optimizer.state.values()) for key, each in values.items()}
    return {name: each.numpy() for name, each in {**net.state_dict(), **state}.items()}
