"""A bug of the guard's never reaches the user, and the user's own exceptions always do."""

import signal
import sys
import zlib
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

import d2_ddp_guard
from d2_ddp_guard import Guard, GuardedDDP, GuardError, install
from d2_ddp_guard.engine.diagnoser import Diagnoser
from d2_ddp_guard.engine.step import StepOrder
from d2_ddp_guard.runtime.boundary import Boundary
from testing.commands import Command
from testing.injection import trainings
from testing.injection.trials import NOT_REACHED, OUR_FAULT, SURVIVED, UNCONTAINED, Fault, Trials
from testing.jobs import GUARD_BROKE
from testing.ways import GUARD, WAYS, Net, batches, fit, prepare, wrapped

needs_monitoring = pytest.mark.skipif(sys.version_info < (3, 12), reason="faults are planted through sys.monitoring")
pytestmark = pytest.mark.may_break


def boom(*_, **__):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    "wrapper",
    [boom, lambda original, x: boom(original(x)), lambda original, x: original(boom())],
    ids=["before", "after", "in"],
)
def test_the_original_is_called_exactly_once(wrapper, capfd):
    boundary, calls = Boundary(), []
    results = [boundary.around(wrapper, lambda x: calls.append(x) or x + 1, each) for each in (1, 5)]
    assert (results, calls, boundary.is_off) == ([2, 6], [1, 5], True)
    assert capfd.readouterr().err.count(GUARD_BROKE) == 1


@pytest.mark.parametrize("clean_up", [int, boom])
def test_the_users_exception_passes_even_if_our_clean_up_fails(clean_up):
    def wrapper(original):
        with ExitStack() as undo:
            undo.callback(clean_up)
            original()

    with pytest.raises(KeyError):
        (boundary := Boundary()).around(wrapper, {}.popitem)
    assert boundary.is_off == (clean_up is boom)


@pytest.mark.parametrize("place", ["step.StepOrder._hook", "runner.read_back", "stats.RunStats.ballot"])
def test_the_exception_of_a_signal_handler_is_the_users(place):
    def on_alarm(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        interrupting.undo()
        raise TimeoutError

    interrupting = pytest.MonkeyPatch()
    interrupting.setattr(f"d2_ddp_guard.engine.{place}", lambda *_: signal.raise_signal(signal.SIGUSR1))
    earlier = signal.signal(signal.SIGUSR1, on_alarm)
    try:
        with pytest.raises(TimeoutError), Guard(model := Net()) as guard:
            fit(model, guard.steps(batches(2)))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert guard.findings == []


def test_a_bug_in_the_diagnosis_does_not_cancel_the_stop(monkeypatch):
    monkeypatch.setattr(Diagnoser, "can_diagnose", boom)
    with pytest.raises(GuardError, match="gradient-not-finite"), Guard(model := Net()) as guard:
        fit(model, guard.steps(batches(3, nan_at=1)))
    assert all(each.isfinite().all() for each in model.parameters())


def test_a_guard_that_has_failed_still_answers_and_the_next_one_works(monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(StepOrder, "__init__", boom)
        guard = Guard(model := Net())
    steps = guard.steps(batches(3))
    with guard, guard.paused():
        guard.images, guard.scaler = [{"file_name": "a.png"}], None
        assert len(steps) == 3 and next(steps) is not None and len(list(steps)) == 2
        assert (guard.skipping, guard.images, guard.truths, guard.counts.skipped_steps) == (False, [], [], 0)
    assert [OUR_FAULT in each.fix for each in guard.findings] == [True]
    with pytest.raises(GuardError), Guard(model) as guard:
        fit(model, guard.steps(batches(2, nan_at=1)))


@pytest.mark.parametrize(
    "keywords",
    [
        {"model": "a name"},
        {"output_dir": 3},
        {"num_classes": "many"},
        {"ground_truth": []},
        {"ignore": ["no-such-rule"]},
    ],
    ids=str,
)
def test_a_wrong_argument_is_not_taken_for_our_bug(keywords):
    with pytest.raises(ValueError, match=r"takes|unknown rule"):
        Guard(**keywords)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda: d2_ddp_guard.GuardHook("out"), marks=pytest.mark.detectron2),
        lambda: install("out"),
        lambda: Guard().after_backward(1, 2),
        lambda: Guard().close(0),
    ],
)
def test_a_call_with_the_wrong_arguments_raises_as_any_would(call):
    with pytest.raises(TypeError, match="positional"):
        call()


def train_twice(rank, way, guilty):
    guard_for = prepare(way)
    if rank == guilty and way != "stock":
        StepOrder.before_forward = boom
    results = []
    for _ in range(2):
        model = wrapped(Net())
        with guard_for(model) as guard:
            results.append(fit(model, (guard or guard_for(model)).steps(batches(3))))
        dist.barrier()
    return results


@pytest.mark.shuts_down
@pytest.mark.parametrize(("size", "guilty"), [(2, 0), (3, 2)])
def test_the_other_ranks_say_that_they_are_unguarded_and_no_later_guard_waits(ranks, way, size, guilty):
    stock, job = (ranks(train_twice, each, guilty, size=size, may_break=True) for each in ("stock", way))
    assert job.results == stock.results
    for rank in range(size):
        said = GUARD_BROKE if rank == guilty else f"is not guarded: the guard has failed on rank {guilty}"
        assert job.output(rank).count(said) == 1 and "finished" not in job.output(rank), job.outputs


def wrap_with_the_flag(rank, kind):
    from d2_ddp_guard.ddp.controller import ReducerController

    if rank:
        ReducerController._follow_reducer = boom
    torch.manual_seed(0)
    net = Net()
    net.unused = torch.nn.Linear(2, 2)
    return fit(kind(net, find_unused_parameters=True), batches(3))


def test_a_wrapper_whose_guard_fails_keeps_the_flag_that_the_user_asked_for(ranks):
    kinds = (torch.nn.parallel.DistributedDataParallel, GuardedDDP)
    stock, job = (ranks(wrap_with_the_flag, kind, may_break=True) for kind in kinds)
    assert job.results == stock.results and GUARD_BROKE in job.output(1)


@needs_monitoring
def test_a_fault_at_any_point_of_a_step_keeps_find_unused_parameters_working(zygote, tmp_path, shapes):
    trials = Trials(zygote, tmp_path, shapes, GUARD, 2, find_unused_parameters=True)
    parts = ("before_forward", "after_forward", "_prepare", "_arm", "_on_accumulator", "_end")
    for fault in (Fault(f"ddp/backward.py:BackwardWatch.{part}", 2) for part in parts):
        outcome, job = trials.outcome(zygote, fault)
        assert outcome == SURVIVED, f"{fault}\n{job.outputs}"


@needs_monitoring
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("way", [*WAYS, pytest.param(trainings.HOOK, marks=pytest.mark.detectron2)])
def test_training_survives_a_seeded_sample_of_faults(zygote, tmp_path, shapes, way, size):
    trials = Trials(zygote, tmp_path, shapes, way, size)
    assert len(UNCONTAINED & trials.calls.keys()) < 0.05 * len(trials.calls)
    # Ordered by a hash, since the functions that the watchdog reaches differ from run to run.
    functions = sorted(trials.calls.keys() - UNCONTAINED, key=lambda each: zlib.crc32(f"{way}{size}{each}".encode()))
    for at, function in enumerate(functions[: 4 if way == trainings.HOOK else 8]):
        fault = Fault(function, min(1 + 2 * (at % 2), trials.calls[function]))
        outcome, job = trials.outcome(zygote, fault)
        assert outcome in (SURVIVED, NOT_REACHED), f"{outcome}: {fault}\n{job.outputs}"


def test_a_guard_that_lives_until_the_interpreter_ends_says_nothing_then(tmp_path):
    code = "import torch, d2_ddp_guard; m = torch.nn.Linear(1, 1); torch.optim.SGD(m.parameters(), 1)"
    code += "; guard = d2_ddp_guard.Guard(m); steps = guard.steps([1, 2]); next(steps)"
    command = Command(tmp_path, "-c", code)
    assert command.finish() == 0 and "Traceback" not in command.output, command.output
