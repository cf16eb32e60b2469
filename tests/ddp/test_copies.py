"""Wrappers that are pickled, copied and dropped."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import Guard, GuardedDDP
from testing import pairs, toys

FEATURES = ["never", "skip_one"]


class Forwarding(DistributedDataParallel):
    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.module, name)


def assert_trains(model, rank):
    assert isinstance(model, Forwarding) and isinstance(model, GuardedDDP) and model.features == FEATURES
    weights = toys.train(model, FEATURES, rank)
    torch.testing.assert_close(weights, toys.train(toys.Toy(FEATURES), FEATURES, rank, by_hand=True), rtol=0, atol=0)


def copy_an_adopted_subclass(rank):
    model = Forwarding(toys.Toy(FEATURES))
    with Guard(model):
        model.register_comm_hook(dist.group.WORLD, allreduce_hook)
        torch.save(model, f"model{rank}.pt")
        copies = [pickle.loads(pickle.dumps(model, protocol)) for protocol in (1, pickle.HIGHEST_PROTOCOL)]
        copies.append(copy.deepcopy(copy.deepcopy(model)))
    for each in copies:
        assert type(each) is type(model)
        assert_trains(each, rank)


def load(rank, path):
    if rank == 0:
        torch.load(path, weights_only=False)(toys.batch(0, 0))
    dist.barrier()
    assert_trains(torch.load(path, weights_only=False), rank)


def test_an_adopted_subclass_is_copied_and_loads_in_a_new_process(ranks):
    job = ranks(copy_an_adopted_subclass)
    assert job.results == ranks(load, job.folder / "model0.pt", deadline=30).results


def use_a_copy_on_rank_0(rank, mode):
    model = GuardedDDP(toys.Toy(FEATURES), find_unused=mode)
    toys.train(model, FEATURES, rank)
    if rank == 0:
        average = copy.deepcopy(model)
        pickle.dumps(average)
        average(toys.batch(0, 0))
        average.requires_grad_(False)(toys.batch(0, 0))
        assert average.findings == []
    dist.barrier()
    return toys.train(model, FEATURES, rank)


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_one_rank_may_use_a_copy_alone(ranks, mode):
    torch.testing.assert_close(*ranks(use_a_copy_on_rank_0, mode, deadline=30).results, rtol=0, atol=0)


def survivors(rank, case):
    features = case.split()
    if "views" in features:
        models = [GuardedDDP(pairs.Part(seed, features)) for seed in range(2)]
        pairs.train(*models, features, rank)
    else:
        models = [GuardedDDP(toys.Toy(features))]
        toys.train(models[0], features, rank)
    held = [weakref.ref(each) for model in models for each in (model, model.module, *model.parameters())]
    del models
    return sum(each() is not None for each in held)


def drop_wrappers(rank, cases):
    survivors(rank, "never")  # torch's imports on first use keep the frames that they were made from
    gc.disable()
    return {case: survivors(rank, case) for case in cases}


def test_a_dropped_wrapper_frees_its_model_without_the_collector(ranks):
    cases = ["plain", "never skip_one", "hidden", "validation_loss skip_all", "empty_batch skip_all", "freeze", "views"]
    assert ranks(drop_wrappers, cases).results == [dict.fromkeys(cases, 0)] * 2
