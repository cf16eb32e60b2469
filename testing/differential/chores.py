"""What programs do between updates. Each returns a value for the rank's notes."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import torch

from testing.differential.models import batch


def validation(learner):
    learner.model.eval()
    with torch.no_grad():
        score = learner.total(learner.model(batch()[0]).mean())
    learner.model.train()
    return score


def validation_with_grad(learner):
    return learner.model(*batch())


def validation_on_one(learner):
    with torch.inference_mode():
        output = learner.net.eval()(batch()[0])
    learner.net.train()
    return output


def saliency_on_one(learner):
    x = batch()[0].requires_grad_()
    return torch.autograd.grad(learner.net(x).sum(), x)


def unrelated_optimizer(_=None):
    probe = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
    for _ in range(2):
        probe(batch()[0]).square().mean().backward()
        optimizer.step()
    return probe.state_dict()


def threads_on_one(_=None):
    probes, x = [torch.nn.Linear(4, 4) for _ in range(4)], batch()[0]

    def fit(probe):
        optimizer = torch.optim.SGD(probe.parameters(), lr=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            probe(x).square().mean().backward()
            optimizer.step()
        return probe.state_dict()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(fit, probes))


def clone_of(module):
    """Copies each module's `__dict__`, as meta-learning libraries do, and halves the copy's weights."""
    clone = object.__new__(type(module))
    clone.__dict__ = module.__dict__.copy()
    clone._parameters = {name: each if each is None else each / 2 for name, each in module._parameters.items()}
    clone._buffers = copy.deepcopy(module._buffers)
    clone._modules = {name: clone_of(each) for name, each in module._modules.items()}
    return clone


def clone_on_one(learner):
    return clone_of(learner.net)(batch()[0])


def copy_on_one(learner):
    modules = list(copy.deepcopy(learner.net).modules())
    return [(len(each._forward_hooks), len(each._forward_pre_hooks), sorted(vars(each))) for each in modules]


def ema_of_wrapper(learner):
    average = copy.deepcopy(learner.wrapped).requires_grad_(False).eval()
    average.broadcast_buffers = False
    return average(batch()[0])


def through_a_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    return isinstance(loaded, type(model)), loaded.state_dict()


def pickled_whole(learner):
    return through_a_pickle(learner.wrapped)


def caught_on_one(_=None):
    try:
        raise ConnectionError("the dashboard is down")
    except ConnectionError as error:
        return str(error)


ON_ALL = [validation, validation_with_grad]
ON_ONE = [validation_on_one, saliency_on_one, unrelated_optimizer, ema_of_wrapper, pickled_whole, caught_on_one]
ON_ONE += [threads_on_one, clone_on_one, copy_on_one]
