"""Two small models that meet in one backward pass, and a loop that can average their gradients by hand."""

import contextlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from testing import toys


class Part(nn.Module):
    """All weights have one shape, so buckets that are paired wrongly mix in silence."""

    def __init__(self, seed, features):
        super().__init__()
        torch.manual_seed(seed)
        self.features = features
        self.body, self.branch = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x, skip=False, bypass=False):
        if bypass:
            return x * 1
        x = checkpoint(self.body, x, use_reentrant=True) if "reentrant" in self.features else self.body(x)
        if "collective" in self.features:
            x = toys.AverageInBackward.apply(x)
        return x.tanh() if skip else self.branch(x.tanh())


def _skips(features, rank, step, view):
    """At steps 0, 2 and 4, so with buckets as first built, as rebuilt, and under the flag."""
    chosen = "healthy" not in features and rank == 1 and step in ((0, 2, 4) if "early" in features else (2, 4))
    return chosen and not ("first_view" in features and view) and not ("last_view" in features and not view)


def _loss(first, second, features, rank, step, view):
    has, skip = features.__contains__, _skips(features, rank, step, view)
    x = toys.batch(rank, step, view).requires_grad_()
    if has("lone"):
        return first(x, skip).square().mean()
    if has("side_by_side"):
        order = (second, first) if skip else (first, second)
        return sum(each(x, skip).square().mean() for each in order)
    if has("sandwich"):
        return first(second(first(x, True)), skip).square().mean()
    x = first(x, skip and not has("in_second"))
    return second(x, skip and has("in_second"), skip and has("bypass")).square().mean()


def train(first, second, features, rank, *, by_hand=False, guard=None):
    has, both = features.__contains__, nn.ModuleList([first, second])
    optimizer = torch.optim.SGD(both.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)
    if has("tensor_hooks"):
        for parameter in both.parameters():
            parameter.register_hook(lambda gradient: gradient * 2)
    for step in guard.steps(range(toys.STEPS)) if guard else range(toys.STEPS):
        optimizer.zero_grad()
        if has("accumulate"):
            with contextlib.ExitStack() as stack:
                for each in () if by_hand else both:
                    stack.enter_context(each.no_sync())
                _loss(first, second, ["healthy"], rank, step, 2).backward()
        sum(_loss(first, second, features, rank, step, view) for view in range(1 + has("views"))).backward()
        if by_hand:
            toys.average(both)
        if guard:
            guard.after_backward()
        optimizer.step()
    return [each.detach().clone() for each in both.parameters()]
