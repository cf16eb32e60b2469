"""Ranks that read the same data, epochs that repeat, and samplers that repeat images on purpose."""

import random

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, WeightedRandomSampler

from d2_ddp_guard import GroundTruth, Guard
from d2_ddp_guard.core import PLAIN_LOOP
from d2_ddp_guard.step.rules.order import SamplesRead, check_overlap, check_same_batches

IMAGES = list(range(48))


class Net(nn.Linear):
    def forward(self, numbers):
        return {"loss": super().forward(numbers[:, None] / len(IMAGES)).square().mean()}


def named(numbers):
    return [GroundTruth([], file_name=f"{each}.png") for each in numbers.tolist()]


def train(loader, *, each_epoch=lambda epoch: None, names=True, epochs=3, wrap=lambda model: model, rate=None):
    """The warnings, and the images of each epoch."""
    model = wrap(Net(1, 1))
    guard, optimizer = Guard(model, ground_truth=named if names else None), torch.optim.SGD(model.parameters(), 0.01)
    read = [[] for _ in range(epochs)]
    for epoch in range(epochs):
        each_epoch(epoch)
        for numbers in guard.steps(loader() if callable(loader) else loader):
            if rate:
                optimizer.param_groups[0]["lr"] = rate(sum(map(len, read)) // len(numbers))
            optimizer.zero_grad()
            model(numbers)["loss"].backward()
            optimizer.step()
            read[epoch] += numbers.tolist()
    guard.close()
    warnings = [each for each in guard.findings if each.severity != "note"]
    assert {each.rule for each in warnings} <= {"data-order-suspect"}
    return [f"{each.message}; {each.fix}" for each in warnings], read


def on_ranks(rank):
    def sampled(sampler, *, set_epoch=True, **options):
        each_epoch = sampler.set_epoch if set_epoch else lambda epoch: None
        return run(DataLoader(IMAGES, 2, sampler=sampler), each_epoch=each_epoch, **options)

    def in_epochs(*epochs, **options):
        sampler = DistributedSampler(IMAGES)
        loader = DataLoader(IMAGES, 4, sampler=sampler)
        return run(loader, len(epochs), each_epoch=lambda at: sampler.set_epoch(epochs[at]), **options)

    def run(loader, epochs=2, **options):
        torch.manual_seed(rank)
        return train(loader, wrap=DistributedDataParallel, epochs=epochs, **options)

    same_seed, turns = torch.Generator().manual_seed(0), iter(range(9))
    validation = DataLoader(IMAGES, 2, sampler=DistributedSampler(IMAGES, seed=rank))
    next(kept := iter(validation))
    results = {
        "same batches": run(DataLoader(IMAGES, 4, shuffle=True, generator=same_seed), epochs=1),
        "same unnamed batches": run(DataLoader(IMAGES, 4), names=False, epochs=1),
        "no sampler": run(DataLoader(IMAGES, 2, shuffle=True), epochs=1),
        "seed for each rank": sampled(DistributedSampler(IMAGES, seed=rank), names=False),
        "no set_epoch": sampled(DistributedSampler(IMAGES), set_epoch=False, epochs=3),
        "no set_epoch, unnamed": sampled(DistributedSampler(IMAGES), set_epoch=False, names=False, epochs=3),
        "a trial pass first": in_epochs(0, 0, 1),
        "a range test of three passes": in_epochs(0, 0, 0, 0, 1, rate=lambda at: 1e-5 * 1.3 ** min(at, 18)),
        "no set_epoch after a range test": in_epochs(0, 0, 0, 0, 0, rate=lambda at: 1e-5 * 1.3 ** min(at, 6)),
        "healthy": sampled(DistributedSampler(IMAGES)),
        "healthy, unnamed": sampled(DistributedSampler(IMAGES), names=False),
        "weighted": run(DataLoader(IMAGES, 2, sampler=WeightedRandomSampler([1.0] * 48, 24))),
        "shards change hands": run(lambda: DataLoader(Subset(IMAGES, IMAGES[(rank + next(turns)) % 2 :: 2]), 2, True)),
        "one batch": run([torch.tensor([1, 2])] * 8, epochs=1),
    }
    return results if kept else None


def test_ranks(ranks):
    first, second = ranks(on_ranks).results
    assert {name: told for name, (told, _) in first.items()} == {name: told for name, (told, _) in second.items()}
    expected = {
        "same batches": "ranks 0, 1 read the same batches",
        "same unnamed batches": "DistributedSampler(dataset)",
        "no sampler": "read the same images within one epoch",
        "seed for each rank": "misses about 25%",
        "no set_epoch": "set_epoch(epoch)",
        "no set_epoch, unnamed": "set_epoch(epoch)",
        "no set_epoch after a range test": "set_epoch(epoch)",
    }
    assert {name: len(told) for name, (told, _) in first.items() if told} == dict.fromkeys(expected, 1)
    assert all(words in first[name][0][0] for name, words in expected.items()), first
    # The faults are real.
    assert first["same batches"][1] == second["same batches"][1]
    assert len({*first["seed for each rank"][1][0], *second["seed for each rank"][1][0]}) < 0.9 * len(IMAGES)
    assert first["no set_epoch"][1][0] == first["no set_epoch"][1][1]


@pytest.mark.parametrize(
    ("loader", "each_epoch", "words"),
    [
        (DataLoader(IMAGES, 2), lambda epoch: None, "shuffle=True"),
        (torch.tensor(IMAGES).split(2), lambda epoch: None, "shuffle=True"),
        (DataLoader(IMAGES, 8, shuffle=True), lambda epoch: torch.manual_seed(0), "seed once"),
    ],
    ids=["unshuffled", "list", "reseeded"],
)
def test_an_order_that_repeats(loader, each_epoch, words):
    (told,), read = train(loader, each_epoch=each_epoch)
    assert words in told and read[0] == read[1]


@pytest.mark.parametrize(
    "loader",
    [DataLoader(IMAGES, 2, shuffle=True), DataLoader(IMAGES[:3], 1, shuffle=True), [torch.arange(16)] * 30],
    ids=["shuffled", "tiny", "one batch"],
)
def test_an_ordinary_order(loader):
    assert train(loader)[0] == []


def test_a_second_training_from_the_same_seed_is_ordinary():
    assert train(torch.tensor(IMAGES).split(2), epochs=2)[0] == []


def test_a_shuffled_training_may_start_from_the_seed_of_a_trial_pass():
    told, read = train(DataLoader(IMAGES, 8, shuffle=True), each_epoch=lambda at: torch.manual_seed(max(at, 1)))
    assert told == [] and read[0] == read[1] != read[2]


def dealt(stream, ranks):
    return {rank: SamplesRead([[each] for each in stream[rank::ranks]]) for rank in range(ranks)}


@pytest.mark.parametrize("ranks", [2, 8])
def test_overlap_is_told_from_repeats_that_are_meant(ranks):
    def shuffled(images, seed):
        return random.Random(seed).sample(images, len(images))

    images = list(range(2000))
    own_seeds = {rank: dealt(shuffled(images, rank), ranks)[rank] for rank in range(ranks)}
    assert check_overlap(own_seeds, PLAIN_LOOP)[0]
    for seed in range(20):
        streams = {
            "two epochs": shuffled(images, seed) + shuffled(images, -seed - 1),
            "repeat factors": shuffled(images + 3 * images[:300], seed),
            "replacement": random.Random(seed).choices(images, k=4000),
            "repeated augmentation": [each for each in shuffled(images, seed) for _ in range(3)],
            "an odd length, unshuffled": images[1:] * 2,
        }
        assert [name for name, each in streams.items() if check_overlap(dealt(each, ranks), PLAIN_LOOP)[0]] == []


def test_machines_that_read_alike_were_given_the_local_rank():
    finding = check_same_batches({rank: dealt(IMAGES, 2)[rank % 2] for rank in range(4)}, PLAIN_LOOP)
    assert "ranks 0, 2" in finding.message and "work of 2" in finding.message and "global rank" in finding.fix
