"""A guard lets go of what it holds, and says only what is so."""

import gc
import multiprocessing
import sys
import threading
import time
import weakref
from contextlib import suppress
from unittest.mock import patch

import pytest
import torch

from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.stored.runs import read_run, run_path
from testing.jobs import logged
from testing.scripts import Loop

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def fold(ending):
    loop = Loop()
    with suppress(KeyError):
        for _ in loop.guard.steps(range(2)):
            loop.step()
            if ending == "break":
                break
            if ending == "exception":
                with loop.guard:
                    raise KeyError
    return weakref.ref(loop.net.weight)


def train_folds(rank, ending):
    threads = threading.active_count()
    gc.disable()
    weights = [fold(ending) for _ in range(4)]
    if ending == "exception":  # it is held until it is seen to be caught, and it holds its frames in a cycle
        time.sleep(1.5)
        gc.collect()
    return sum(each() is not None for each in weights), threading.active_count() - threads


@pytest.mark.parametrize("ending", ["finish", "break", "exception"])
@pytest.mark.parametrize("size", [1, 2])
def test_dropped_guards_free_their_models_and_share_their_threads(ranks, ending, size):
    job = ranks(train_folds, ending, size=size)
    assert all(models == 0 and threads <= size for models, threads in job.results), job.results
    assert job.findings() == [] and job.output().count("d2-guard: finished") == 4 * (ending != "exception")


def end(rank, how, is_kept):
    loop = Loop()
    loop.train()
    end.kept = loop if is_kept else None
    del loop
    {"returns": lambda: None, "crashes": lambda: 1 / 0, "exits": lambda: sys.exit(1)}[how]()


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize(("how", "ended"), [("returns", "finished"), ("crashes", "stopped"), ("exits", "exited")])
@pytest.mark.shuts_down
def test_only_a_script_that_returns_has_finished(ranks, how, ended, is_kept):
    job = ranks(end, how, is_kept, size=1)
    assert job.codes == [int(how != "returns")] and read_run(run_path(job.folder / "out", 0)).ended == ended
    assert ("finished" in job.output(), "no warning" in job.output()) == (how == "returns",) * 2


def fail_in_a_child(rank):
    def work():
        loop = Loop()
        with loop.guard:
            loop.train()
            raise ValueError("the planted fault")

    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join()
    return child.exitcode, [each.rule for each in logged("out")]


@pytest.mark.shuts_down
def test_an_exception_that_a_launcher_catches_is_uncaught(ranks):
    assert ranks(fail_in_a_child, size=1).results == [(1, ["rank-failed"])]


def test_a_message_quotes_the_users_text_as_it_is():
    text, loop = "the mapper could not read /data/the mapper/GUARD.ON_BAD_STEP skip/7.png", Loop()
    loop.net.register_forward_hook(lambda *_: {}[text])
    with pytest.raises(KeyError), loop.guard:
        loop.train()
    assert text in loop.guard.findings[-1].message


def test_a_guard_can_be_used_again_after_it_was_closed():
    loop = Loop()
    for _ in range(2):
        with loop.guard:
            loop.train()
    with pytest.raises(RuntimeError, match="loss-not-finite"):
        for _ in loop.guard.steps(range(1)):
            loop.backward(float("nan"))
            loop.optimizer.step()


def test_steps_can_be_taken_by_next_and_then_by_for():
    loop = Loop()
    steps = loop.guard.steps(range(4), start=10)
    taken = [next(steps), next(steps), *steps]
    assert taken == [0, 1, 2, 3] and [each.iteration for each in loop.guard.history.steps] == [10, 11, 12, 13]


def vote_and_look(rank):
    given, from_numpy = [], torch.from_numpy
    comm = Comm.of()
    with patch.object(torch, "from_numpy", lambda array: given.append(weakref.ref(array)) or from_numpy(array)):
        comm.vote([rank])
    time.sleep(0.3)
    return [each() is not None for each in given]


@pytest.mark.shuts_down
def test_gloos_thread_is_never_the_last_to_hold_a_tensor(ranks):
    """It would need the GIL to free it, and that aborts a process that is shutting down."""
    assert ranks(vote_and_look).results == [[True]] * 2
