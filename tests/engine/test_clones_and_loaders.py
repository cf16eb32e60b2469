"""Copies of a guarded model are their own models, and a guarded loader is still a loader."""

import copy
import io
import os
import pickle
import tempfile

import pytest
import torch
from torch.utils.data import DataLoader

from d2_ddp_guard import Guard
from testing import ways
from testing.differential.chores import clone_of

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


class Doubled(ways.Net):
    def __init__(self, other):
        self.__dict__.update(other.__dict__)

    def forward(self, x):
        return 2 * self.layers(x)


def call_clones(rank, way, compiles):
    guard_of, net, outputs = ways.prepare(way), ways.Net(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for x in guard_of(net).steps(ways.batches(5)):
        ways.fit(net, [x], optimizer)
        clones = [torch.compile(each, backend="eager") if compiles else each for each in (clone_of(net), Doubled(net))]
        outputs = [each(x).tolist() for each in (net, *clones)]
    assert outputs[0] not in outputs[1:]
    return outputs


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_clone_from_the_dict_runs_its_own_weights_and_forward(as_stock, compiles):
    assert as_stock(call_clones, compiles, size=1).rules() == []


def hook_of_the_script(*_):
    return None


def test_copies_made_in_a_step_keep_the_scripts_hooks_and_none_of_ours():
    net = ways.Net()
    net.register_forward_hook(hook_of_the_script)
    net.register_forward_pre_hook(hook_of_the_script, with_kwargs=True)

    def hooks_in_copies():
        copies = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
        return [{name: dict(table) for name, table in vars(each).items() if "_forward_" in name} for each in copies]

    expected = hooks_in_copies()
    with Guard(net) as guard:
        for _ in guard.steps(range(2)):
            assert len(net._forward_hooks) == 2 and hooks_in_copies() == expected
            torch.save(net, file := io.BytesIO())
            assert b"d2_ddp_guard" not in file.getvalue()
    assert not vars(net._forward_hooks)


def train_for_epochs(rank, guarded):
    guard_of, net = ways.prepare(ways.GUARD if guarded else ways.STOCK), ways.Net()
    loader = DataLoader(torch.cat(ways.batches(3)), 6, shuffle=True)
    loader = guard_of(net).steps(loader) if guarded else loader
    seen = [next(iter(loader)).tolist(), len(loader), len(loader.dataset), loader.batch_size]
    for _ in range(3):
        seen.append(ways.fit(net, loader))
        for x in loader:
            seen.append(x.tolist())
            break
    return seen


def test_one_guarded_loader_serves_every_epoch(like_stock):
    like_stock(train_for_epochs, size=1)


def test_a_guarded_generator_has_no_length_and_runs_out_once():
    steps = Guard().steps(each for each in range(3))
    assert steps and list(steps) == [0, 1, 2] and list(steps) == [] and next(steps, None) is None


def train_with_a_guard_that_is_off(rank, way):
    ways.prepare(way)
    model = ways.wrapped(ways.Net())
    with Guard(model, output_dir="out", enabled=False) as guard:
        ways.fit(model, guard.steps(ways.batches(4, nan_at=1)))
        guard.after_backward(torch.tensor(torch.nan))
        guard.before_saving()
    return type(model).__name__, guard.findings, all(each.isnan().any() for each in model.parameters())


def test_a_guard_that_is_turned_off_does_nothing(ranks, way):
    job = ranks(train_with_a_guard_that_is_off, way)
    assert job.results == [("DistributedDataParallel", [], True)] * 2 and not os.listdir(job.folder / "out")


def train_in_a_deleted_folder(rank, way):
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
    if way == ways.INSTALLED:
        ways.install()
    net = (torch.manual_seed(0), ways.Net())[1]
    steps = Guard(net, output_dir="out").steps if way == ways.GUARD else iter
    result = ways.fit(net, steps(ways.batches(3)))
    os.chdir(home)
    return result


def test_training_needs_no_working_directory(as_stock):
    assert "the working directory is deleted" in as_stock(train_in_a_deleted_folder, size=1).output()


class Rotation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 4, dtype=torch.cfloat))

    def forward(self, x):
        return (x.cfloat() @ self.weight.conj()).abs()


def train_complex(rank, way, nan_at=None):
    guard_of, net = ways.prepare(way), Rotation()
    return ways.fit(net, guard_of(net).steps(ways.batches(5, nan_at)))


def test_complex_parameters_stay_checked(as_stock, ranks, way):
    assert as_stock(train_complex, size=1).rules() == []
    assert ranks(train_complex, way, 3, size=1).stopped_by(ways.RULE_FOR_NAN[way]).iteration == 3
