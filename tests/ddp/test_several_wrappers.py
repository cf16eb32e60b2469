"""Several wrappers or forwards in one backward pass, against gradients averaged by hand."""

import contextlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import Guard, GuardedDDP
from d2_ddp_guard.distributed import replicas
from testing import pairs, toys

CASES = [
    "healthy views", "chain", "views", "views early", "views in_second", "views first_view", "views last_view",
    "side_by_side", "side_by_side views early", "sandwich", "reentrant in_second", "views accumulate",
    "views collective", "views tensor_hooks", "views bucket_view", "views in_second bypass", "lone tensor_hooks",
]  # fmt: skip
# How the first and the second model are wrapped.
WAYS = ["auto auto", "always always", "guard auto", "always guard", "guard stock", "stock auto"]
# Stock DDP cannot do these even when it is alone.
BEYOND_STOCK = ("reentrant", "bypass", "last_view", "collective")


def wrap(module, way, features):
    options = {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": "bucket_view" in features}
    if way in ("auto", "always"):
        return GuardedDDP(module, find_unused=way, **options)
    return DistributedDataParallel(module, find_unused_parameters=way == "stock", **options)


def train(rank, case, ways):
    features = case.split()
    models = [wrap(pairs.Part(seed, features), way, features) for seed, way in enumerate(ways)]
    with Guard(models[ways.index("guard")]) if "guard" in ways else contextlib.nullcontext() as guard:
        return pairs.train(*models, features, rank, guard=guard)


def cases_for(ways):
    return [case for case in CASES if "stock" not in ways or not any(word in case for word in BEYOND_STOCK)]


def train_cases(rank, ways):
    results, replicas._LENGTHS = {}, (64,)  # each wrapper would send megabytes in its self-test
    for case in cases_for(ways):
        print("case:", case, flush=True)
        features = case.split()
        by_hand = pairs.train(pairs.Part(0, features), pairs.Part(1, features), features, rank, by_hand=True)
        results[case] = train(rank, case, ways), by_hand
    return results


@pytest.mark.parametrize("ways", WAYS)
def test_gradients_are_the_average_whatever_each_rank_skips(ranks, ways):
    for results in ranks(train_cases, ways.split()).results:
        assert [case for case, pair in results.items() if not all(map(torch.equal, *pair))] == []


def train_beside_a_wrapper_built_earlier(rank):
    features = ["views", "first_view"]
    first, second = wrap(pairs.Part(0, features), "stock", features), wrap(pairs.Part(1, features), "auto", features)
    by_hand = pairs.train(pairs.Part(0, features), pairs.Part(1, features), features, rank, by_hand=True)
    return pairs.train(first, second, features, rank), by_hand


def test_a_stock_wrapper_that_is_older_than_any_guarded_one_is_found(ranks):
    for pair in ranks(train_beside_a_wrapper_built_earlier).results:
        assert all(map(torch.equal, *pair))


def add_a_second_model_midway(rank, kind):
    first = kind(pairs.Part(0, []))
    first.requires_grad_(False)(toys.batch(rank, 0))
    first.requires_grad_(True)
    return pairs.train(first, kind(pairs.Part(1, [])), ["healthy", "views"], rank)


def test_a_second_wrapper_may_come_after_a_forward_with_no_backward(ranks):
    guarded, stock = (
        ranks(add_a_second_model_midway, kind).results[0] for kind in (GuardedDDP, DistributedDataParallel)
    )
    assert all(map(torch.equal, guarded, stock))


def train_healthy(rank, kind):
    torch.manual_seed(0)
    models = [kind(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(9)))) for _ in range(2)]
    for step in range(3):
        models[1](models[0](toys.batch(rank, step))).sum().backward()
    return [each.grad for model in models for each in model.parameters()]


def test_a_healthy_pair_rounds_as_stock_does_on_three_ranks(ranks):
    guarded, stock = (ranks(train_healthy, kind, size=3).results[0] for kind in (GuardedDDP, DistributedDataParallel))
    assert all(map(torch.equal, guarded, stock))


def note_when_buckets_leave(rank):
    events = []

    def note(_, bucket):
        events.append("bucket")
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model, other = GuardedDDP(pairs.Part(0, [])), GuardedDDP(pairs.Part(1, []))
    model.register_comm_hook(None, note)
    other(toys.batch(rank, 0))
    x = toys.batch(rank, 0).requires_grad_().exp()
    x.register_hook(lambda _: events.append("input"))
    model(x).sum().backward()
    return events


def test_a_wrapper_with_a_pass_to_itself_still_reduces_during_it(ranks):
    assert ranks(note_when_buckets_leave).results == [["bucket", "input"]] * 2
