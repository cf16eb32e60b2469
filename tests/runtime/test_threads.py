"""Threads that train models of their own neither crash nor touch each other."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from d2_ddp_guard import Guard, GuardError
from testing import ways

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def train_in_threads(rank, way):
    guard_of, nets = ways.prepare(way), [ways.Net() for _ in range(60)]
    sys.setswitchinterval(1e-5)

    def trial(index):
        loader = guard_of(nets[index]).steps(ways.batches(5, nan_at=3 if index == 7 else None))
        try:
            result = ways.fit(nets[index], loader)
        except GuardError:
            return "failed"
        return result if all(each.isfinite().all() for each in nets[index].parameters()) else "failed"

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(trial, range(len(nets))))


def test_each_thread_trains_as_stock_and_a_fault_stops_its_own_trial_alone(as_stock, way):
    job = as_stock(train_in_threads, size=1)
    assert job.results[0].count("failed") == 1 and job.rules() == [ways.RULE_FOR_NAN[way]]


@pytest.mark.parametrize("where", ["this thread", "another thread"])
def test_a_skipped_step_leaves_an_unrelated_optimizer_alone(where):
    net, other = ways.Net(), ways.Net()
    optimizer, before = torch.optim.SGD(net.parameters(), 0.1), (ways.weights(net), ways.weights(other))
    with Guard(net, on_bad_step="skip") as guard, ThreadPoolExecutor(1) as pool:
        for x in guard.steps(ways.batches(1, nan_at=0)):
            (loss := ways.loss_of(net, x)).backward()
            guard.after_backward(loss)
            work = other, ways.batches(1)
            ways.fit(*work) if where == "this thread" else pool.submit(ways.fit, *work).result()
            optimizer.step()
    assert ways.weights(net) == before[0] and ways.weights(other) != before[1]


def test_a_skipped_step_holds_back_another_optimizer_that_its_loss_has_spoilt():
    net, scale = ways.Net(), torch.ones((), requires_grad=True)
    optimizers = [torch.optim.SGD(each, 0.1) for each in ([scale], net.parameters())]
    with Guard(net, on_bad_step="skip") as guard:
        for x in guard.steps(ways.batches(1, nan_at=0)):
            (loss := scale * ways.loss_of(net, x)).backward()
            guard.after_backward(loss)
            for optimizer in optimizers:
                optimizer.step()
    assert scale == 1


def build_here_and_train_there(rank):
    ways.prepare(ways.INSTALLED)
    net = ways.Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    with ThreadPoolExecutor(1) as pool:
        return type(pool.submit(ways.fit, net, ways.batches(6, nan_at=4), optimizer).exception()).__name__


def test_a_thread_is_guarded_although_another_built_its_optimizer(ranks):
    assert ranks(build_here_and_train_there, size=1).results == ["GuardError"]
