"""Other trainings in the same process, before a plain loop's main one and after it."""

import contextlib
import copy

import torch
from torch import nn

from d2_ddp_guard import GuardError
from testing.differential.models import batch


def _fit(learner, rates, spoilt=None):
    """Trains the learner's model with an optimizer of its own. The batch at index `spoilt` is NaN."""
    optimizer, steps = torch.optim.SGD(learner.net.parameters(), rates[0]), list(enumerate(rates))
    for index, rate in learner.guard.steps(steps) if learner.guard else steps:
        x, y = batch()
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (learner.model(x) - y * (float("nan") if index == spoilt else 1)).square().mean().backward()
        optimizer.step()


@contextlib.contextmanager
def _weights_put_back(learner):
    start = copy.deepcopy(learner.net.state_dict())
    yield
    learner.net.load_state_dict(start)
    learner.net.zero_grad()


def range_test(learner):
    """Raises the rate until the weights are no longer finite."""
    with _weights_put_back(learner):
        _fit(learner, [10.0 ** (index - 4) for index in range(24)])
        assert any(each.isnan().any() for each in learner.net.parameters())


def failed_trial(learner):
    """One trial of a sweep. The guard ends it sooner than stock does, and the next is seeded afresh."""
    with _weights_put_back(learner), torch.random.fork_rng([]), contextlib.suppress(GuardError):
        _fit(learner, [0.01] * 4, spoilt=2)


def later_phase(learner, form):
    """Goes on training part of the model on this rank alone, through a module that the guard has not met."""
    stem = learner.net.stem
    model = {"traced": torch.fx.symbolic_trace, "extended": lambda each: nn.Sequential(each, nn.Linear(8, 2))}[form](
        stem
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(batch()[0]).square().mean().backward()
        optimizer.step()
    return model.state_dict()
