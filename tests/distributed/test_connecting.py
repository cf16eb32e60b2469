"""The guard's own connections, under the stores and the start-ups of real launchers."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from d2_ddp_guard.distributed.stopping import deadlocks
from d2_ddp_guard.distributed.transport.comm import Comm
from testing.scripts import Loop


def train_over_a_file(rank, fault=False):
    dist.init_process_group("gloo", init_method=f"file://{os.path.abspath('store')}", rank=rank, world_size=2)
    loop, sizes = Loop(), []
    for step in loop.guard.steps(range(6)):
        loop.backward(float("nan") if fault and (rank, step) == (1, 2) else 1)
        loop.optimizer.step()
        time.sleep(0.7)
        sizes.append(os.path.getsize("store"))
    return sizes[-2] - sizes[2]


def test_a_healthy_run_does_not_write_to_a_file_store(ranks):
    assert ranks(train_over_a_file, joined=False).results == [0, 0]


def test_a_stop_travels_through_a_file_store(ranks):
    assert ranks(train_over_a_file, True, joined=False).stopped_by("loss-not-finite").rank == 1


def connect_late(rank):
    # To the guard, NCCL is any backend without "gloo" in its name.
    dist.Backend.register_backend("other", lambda *given: dist.ProcessGroupGloo(*given), devices=["cpu"])
    dist.init_process_group("other")
    time.sleep(13 * (rank == 2))
    return Comm.of().why_no_gloo


@pytest.mark.slow
def test_a_rank_that_comes_late_does_not_cost_the_job_its_gloo_groups(ranks):
    assert ranks(connect_late, size=3, joined=False, leave_together=False).results == [""] * 3


LONE = {
    "all_gather": lambda group: dist.all_gather_into_tensor(torch.ones(4), torch.ones(2), group=group),
    "all_to_all": lambda group: dist.all_to_all_single(torch.ones(2), torch.ones(2), group=group),
    "new_group": lambda group: dist.new_group(),
}


def call_alone(rank, name):
    deadlocks.BLOCKED_FOR = 0.4
    spare, loop = dist.new_group(), Loop()
    for step in loop.guard.steps(range(3)):
        loop.step()
        if (step, rank) == (1, 0):
            LONE[name](spare)


@pytest.mark.parametrize("name", LONE)
def test_a_lone_call_is_named_under_whichever_method_this_torch_has_for_it(ranks, name):
    assert name in ranks(call_alone, name, deadline=40).stopped_by("collective-mismatch").message
