"""Each training in a process is guarded afresh, or is said not to be, and ends with a summary that is true."""

import contextlib
import copy
import os
import sys

import pytest
import torch

from d2_ddp_guard import Guard, GuardError
from d2_ddp_guard.stored.runs import read_run, run_path
from testing import ways

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def sweep(rank, way, shares_the_model):
    guard_of, results, kept = ways.prepare(way), [], []
    start = copy.deepcopy(ways.Net().state_dict())
    for nan_at in (None, 2, None, 1, None):
        if not (kept and shares_the_model):
            model = ways.wrapped(net := ways.Net())
            loader_of = guard_of(model).steps
        net.load_state_dict(start)
        kept.append((model, loader_of, optimizer := torch.optim.SGD(model.parameters(), 0.05)))
        with contextlib.suppress(GuardError):
            for x in loader_of(ways.batches(4, nan_at)):
                ways.loss_of(model, x).backward()
                optimizer.step()
                optimizer.zero_grad()
            results += [ways.weights(model)] * (nan_at is None)
    return results


@pytest.mark.parametrize("shares_the_model", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_caught_stop_ends_its_own_trial_and_no_other(as_stock, way, size, shares_the_model):
    job = as_stock(sweep, shares_the_model, size=size)
    assert len(job.results[0]) == 3 and [each.rule for each in job.errors()] == [ways.RULE_FOR_NAN[way]] * 2
    assert job.output().count("the script caught this stop: error[") == 2


def update_after_a_caught_stop(rank, way):
    guard_of, net = ways.prepare(way), ways.Net()
    optimizer, guard = torch.optim.SGD(net.parameters(), 0.05), guard_of(net)
    with pytest.raises(GuardError):
        ways.fit(net, guard.steps(ways.batches(3, nan_at=1)), optimizer)
    with pytest.raises(GuardError):
        optimizer.step()
    return all(each.isfinite().all() for each in net.parameters())


def test_the_refused_update_stays_refused(ranks, way):
    assert ranks(update_after_a_caught_stop, way, size=1).results == [True]


LATER = {
    "traced": torch.fx.symbolic_trace,
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "extended": lambda net: torch.nn.Sequential(net, torch.nn.Linear(1, 1)),
}


def train_in_two_phases(rank, way, form, keeps_the_optimizer, nan_at=None):
    ways.prepare(way)
    net = ways.Net()
    ways.fit(net, ways.batches(5), first := torch.optim.SGD(net.parameters(), 0.05))
    return ways.fit(LATER[form](net), ways.batches(8, nan_at), first if keeps_the_optimizer else None)


@pytest.mark.parametrize(
    ("form", "keeps_the_optimizer"),
    [("traced", True), ("traced", False), ("extended", False), pytest.param("compiled", True, marks=pytest.mark.slow)],
)
def test_a_second_phase_is_guarded(ranks, form, keeps_the_optimizer):
    job, stock = (ranks(train_in_two_phases, way, form, keeps_the_optimizer, size=1) for way in ("install", "stock"))
    assert job.results == stock.results and job.rules() == ["not-checked"] * keeps_the_optimizer
    stopped = ranks(train_in_two_phases, ways.INSTALLED, form, keeps_the_optimizer, 6, size=1)
    assert stopped.stopped_by("gradient-not-finite" if keeps_the_optimizer else "loss-not-finite")


def train_after_an_unclosed_guard(rank, is_kept):
    ways.prepare(ways.INSTALLED)
    guard = Guard(first := ways.Net())
    ways.fit(first, guard.steps(ways.batches(2)))
    if not is_kept:
        del guard
    ways.fit(ways.Net(), ways.batches(4, nan_at=2))


def test_an_unclosed_guard_does_not_hide_the_next_training(ranks):
    ranks(train_after_an_unclosed_guard, False, size=1).stopped_by("loss-not-finite")
    job = ranks(train_after_an_unclosed_guard, True, size=1)
    assert job.output().count("is not guarded: the script has a Guard of its own") == 1


def train_a_model_that_was_built_early(rank):
    ways.prepare(ways.INSTALLED)
    nets, bare = [ways.Net(), ways.Net()], torch.ones(2, requires_grad=True)
    optimizers = [torch.optim.SGD(each, 0.05) for each in (nets[0].parameters(), [bare], nets[1].parameters())]
    ways.fit(nets[0], ways.batches(5), optimizers[0])
    for _ in range(8):
        bare.sum().backward()
        optimizers[1].step()
    ways.fit(nets[1], ways.batches(5, nan_at=3), optimizers[2])


def test_an_optimizer_that_starts_late_is_guarded_or_is_said_not_to_be(ranks):
    job = ranks(train_a_model_that_was_built_early, size=1)
    assert job.stopped_by("loss-not-finite") and job.output().count("optimizer trains is not guarded") == 1


def catch_a_crash(rank, way, place, goes_on=False):
    guard_of, model = ways.prepare(way), ways.wrapped(ways.Net())
    optimizer, guard = torch.optim.SGD(model.parameters(), 0.05), guard_of(model)
    for index, x in enumerate(guard.steps(ways.batches(6))):
        fails = index == 3 and rank == int(torch.distributed.is_initialized())
        try:
            optimizer.zero_grad()
            output = model(x[:, :3] if fails and place == "model" else x)
            torch.nn.functional.cross_entropy(output * torch.arange(2), torch.full((6,), 2 * fails)).backward()
            optimizer.step()
        except (RuntimeError, IndexError):
            if not fails:
                raise
            if not goes_on:
                break


@pytest.mark.shuts_down
def test_a_script_that_catches_its_crash_in_the_model_has_not_finished(ranks):
    job = ranks(catch_a_crash, ways.INSTALLED, "model", size=1)
    [finding] = job.findings()
    assert job.codes == [0] and finding.severity == "warning" and "cannot be multiplied" in finding.message
    assert "finished" not in job.output() and read_run(run_path(job.folder / "out", 0)).ended == "exited"


@pytest.mark.shuts_down
def test_nor_has_one_that_catches_its_crash_in_the_loss(ranks, way):
    output = ranks(catch_a_crash, way, "loss", size=1).output()
    assert "between a forward pass and its update" in output and "finished" not in output


@pytest.mark.shuts_down
def test_one_that_trains_on_after_the_exception_has(ranks, way):
    job = ranks(catch_a_crash, way, "model", goes_on=True, size=1)
    assert job.rules() == [] and "finished" in job.output()


@pytest.mark.shuts_down
def test_a_rank_that_swallows_its_crash_is_named_to_the_rank_that_it_leaves_waiting(ranks):
    job = ranks(catch_a_crash, ways.INSTALLED, "model", leave_together=False)
    assert job.codes[0] == 1 and "cannot be multiplied" in job.errors()[0].message, job.outputs


def sweep_with_closures(rank, way):
    guard_of, model = ways.prepare(way), ways.wrapped(ways.Net())
    guard, start = guard_of(model), copy.deepcopy(model.state_dict())
    trials = [ways.batches(4, nan_at=2), ways.batches(4)]
    for batches in trials:
        model.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with contextlib.suppress(GuardError):
            for x in guard.steps(batches):
                optimizer.zero_grad()
                optimizer.step(lambda x=x: ways.loss_of(model, x).backward())
    return [each.tolist() for each in model.parameters()]


def test_a_trial_that_begins_with_a_closure_is_a_new_training(as_stock):
    assert as_stock(sweep_with_closures).codes == [0, 0]


def crash_in_the_first_trial(rank):
    catch_a_crash(1, ways.INSTALLED, "model")
    ways.fit(ways.wrapped(ways.Net()), ways.batches(5))


@pytest.mark.shuts_down
def test_the_next_trial_does_not_hide_that_one_has_crashed(ranks):
    job = ranks(crash_in_the_first_trial)
    assert job.codes == [0, 0] and "cannot be multiplied" in job.output() and job.output().count("finished") == 1


def train_on_through_functional_call(rank):
    ways.prepare(ways.INSTALLED)
    net = ways.Net()
    optimizer, model = torch.optim.SGD(net.parameters(), 0.05), ways.wrapped(net)
    ways.fit(model, ways.batches(3), optimizer)
    for index, x in enumerate(ways.batches(4)):
        optimizer.zero_grad()
        weights = {name: each * 1 for name, each in net.named_parameters()}
        torch.func.functional_call(net, weights, (x * torch.nan if index == 2 else x,)).sum().backward()
        optimizer.step()


def test_updates_that_pass_by_the_wrapper_and_the_model_are_checked(ranks):
    assert ranks(train_on_through_functional_call).stopped_by("gradient-not-finite")


def test_steps_have_a_length_only_if_the_batches_do():
    with Guard(ways.Net()) as guard:
        assert len(guard.steps([1, 2])) == 2 and not hasattr(guard.steps(iter([1, 2])), "__len__")


def crash_in_the_loss(rank):
    ways.prepare(ways.INSTALLED)
    torch.nn.functional.cross_entropy(ways.wrapped(ways.Net())(ways.batches(1)[0]), torch.full((6,), rank)).backward()


def test_a_crash_in_the_loss_is_not_put_down_to_backward(ranks):
    assert "during the loss or the backward pass" in ranks(crash_in_the_loss).stopped_by("rank-failed").message


def train_with_nobody_reading(rank, way):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, sys.stderr.fileno())
    guard_of, net = ways.prepare(way), ways.Net()
    return ways.fit(net, guard_of(net).steps(ways.batches(2)))


@pytest.mark.shuts_down
def test_a_summary_that_cannot_be_written_leaves_the_exit_status_alone(as_stock):
    assert as_stock(train_with_nobody_reading, size=1).codes == [0]
