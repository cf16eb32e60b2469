"""A process that does useful work is never ended."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tqdm import tqdm

from testing.jobs import headlines
from testing.scripts import Loop

LIMITS = {"report_after": 0, "abort_after": 0.6}
LONGER_THAN_THE_LIMIT = 1.5


def save_slowly():
    time.sleep(5.5)  # a blocked rank would be gone by then
    Path("saved").touch()


class EarlyStop(Exception):
    pass


def stop_early(rank, where):
    loop = Loop()
    try:
        with loop.guard:
            for index in loop.guard.steps(range(9)):
                if index == 3:
                    if rank == 0 and where == "before":
                        save_slowly()
                    raise EarlyStop
                loop.step()
    except EarlyStop:
        if rank == 0 and where == "after":
            save_slowly()
        dist.barrier()


@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.shuts_down
def test_a_caught_early_stop_lets_rank_0_save_and_is_no_finding(ranks, where):
    job = ranks(stop_early, where)
    assert job.codes == [0, 0] and (job.folder / "saved").exists(), job.outputs
    assert job.findings(0) == job.findings(1) == [] and "finished" not in job.outputs


def preempt(rank, handlers):
    if rank in handlers:
        signal.signal(signal.SIGTERM, lambda *_: (rank == 0 and save_slowly(), sys.exit(143)))
    loop = Loop()
    with loop.guard:
        for _ in loop.guard.steps(range(9)):
            loop.step()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("handlers", [[0], [0, 1]])
@pytest.mark.shuts_down
def test_a_handler_for_sigterm_may_save(ranks, handlers):
    job = ranks(preempt, handlers)
    assert job.codes == [143, 143] and (job.folder / "saved").exists() and headlines(job.outputs) == []


def save_in_a_handler_that_steps_aside(rank, guarded):
    loop = Loop(guarded)
    previous = signal.signal(
        signal.SIGTERM, lambda *_: (signal.signal(signal.SIGTERM, previous), rank or save_slowly())
    )
    loop.train()
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    return loop.train()


def test_a_handler_may_put_the_previous_one_back(ranks):
    job = ranks(save_in_a_handler_that_steps_aside, True)
    assert job.codes == [0, 0] and (job.folder / "saved").exists()


def look_at_the_previous_handler(rank, guarded):
    loop, heard = Loop(guarded), []
    shown = signal.getsignal(signal.SIGTERM)

    def on_preemption(number, frame):
        heard.append(number)
        if callable(previous):
            previous(number, frame)

    previous = signal.signal(signal.SIGTERM, on_preemption)
    loop.train()
    os.kill(os.getpid(), signal.SIGTERM)
    return loop.train(), heard, shown is previous is signal.SIG_DFL


def test_a_handler_that_chains_to_the_previous_one_finds_the_default(like_stock):
    assert like_stock(look_at_the_previous_handler).results[0][1:] == ([signal.SIGTERM], True)


def fail_while_a_thread_saves(rank):
    loop = Loop()
    threading.Thread(target=lambda: (time.sleep(2), Path(f"saved{rank}").touch())).start()
    for _ in loop.guard.steps(range(2)):
        loop.backward(float("nan"))
        loop.optimizer.step()


@pytest.mark.shuts_down
def test_a_stop_waits_for_a_thread_that_saves(ranks):
    job = ranks(fail_while_a_thread_saves)
    assert job.stopped_by("loss-not-finite") and len(list(job.folder.glob("saved*"))) == 2


def swallow_sigterm(rank):
    loop = Loop()
    for _ in loop.guard.steps(range(3)):
        loop.step()
        with suppress(BaseException):
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.shuts_down
def test_sigterm_ends_a_script_with_a_bare_except_as_it_would_without_the_guard(ranks):
    assert ranks(swallow_sigterm).codes == [143, 143]


def catch_ctrl_c(rank, guarded):
    loop = Loop(guarded)
    try:
        for _ in loop.guard.steps(range(9)):
            loop.step()
            os.kill(os.getpid(), signal.SIGINT)
    except KeyboardInterrupt:
        return loop.train()


@pytest.mark.shuts_down
def test_a_caught_ctrl_c_leaves_the_exit_status_alone(like_stock):
    like_stock(catch_ctrl_c)


def compute(*_):
    end = time.monotonic() + LONGER_THAN_THE_LIMIT
    while time.monotonic() < end:
        torch.ones(200, 200) @ torch.ones(200, 200)


@torch.no_grad()
def score_elsewhere():
    time.sleep(LONGER_THAN_THE_LIMIT)


def evaluate():
    time.sleep(60)


def be_slow(rank, how):
    loop = Loop(**LIMITS)
    for _ in (bar := tqdm(loop.guard.steps(range(2)))):
        loop.step()
        if how == "long backward":
            square = torch.eye(700, requires_grad=True)
            product, end = square, time.monotonic() + LONGER_THAN_THE_LIMIT / 2
            while time.monotonic() < end:
                product = product @ square
            product.sum().backward()
        elif how == "paused":
            with loop.guard.paused():
                time.sleep(LONGER_THAN_THE_LIMIT)
        elif how == "in eval mode":
            loop.model.eval()
            time.sleep(LONGER_THAN_THE_LIMIT)
        elif how != "idle after break":
            {"computing": compute, "without gradients": score_elsewhere, "named evaluate": evaluate}[how]()
        break
    time.sleep(LONGER_THAN_THE_LIMIT if how == "idle after break" else 0)
    return bool(bar.n >= 0)


@pytest.mark.parametrize(
    "how", ["long backward", "idle after break", "paused", "computing", "in eval mode", "without gradients"]
)
def test_slow_work_is_no_stall(ranks, how):
    job = ranks(be_slow, how, size=1)
    assert job.results == [True] and job.findings() == []


def test_a_name_alone_does_not_excuse_a_hang(ranks):
    assert "in evaluate" in ranks(be_slow, "named evaluate", size=1).stopped_by("rank-stalled").stack
