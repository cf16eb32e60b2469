"""Over NCCL, a rank that waits for another does so at its next read, anywhere in the user's code."""

import json
import time

import pytest
import torch
import torch.distributed as dist

from testing import gpus
from testing.gpu_loop import Loop
from tests.gpu.outcomes import assert_quiet, the_cause


def hang(seconds=600):
    time.sleep(seconds)


def mean_over_ranks():
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


class InLoader(Loop):
    def edit(self, batch):
        if self.at(2, rank=1):
            hang()


class InForward(Loop):
    """Before a layer that communicates, as SyncBatchNorm does."""

    def edit(self, batch):
        self.net.in_forward = lambda: (self.at(2, rank=1) and hang(), mean_over_ranks())


class InBackward(Loop):
    def edit(self, batch):
        if self.at(2, rank=1):
            self.net.middle.weight.register_hook(lambda _: hang())


class AfterTheLoop(Loop):
    def after_loop(self):
        if self.rank == 1:
            hang()
        mean_over_ranks()


def train(rank, loop, timeout=120, **settings):
    gpus.join(rank, timeout=timeout)
    Loop(guarded=False).train(1)  # a GPU's first kernels take longer to load than these limits
    loop(**settings).train()


def assert_blames_rank_1(job):
    cause = the_cause(job)
    assert (cause.rule, cause.rank) == ("rank-stalled", 1) and "in hang" in cause.stack, job.outputs


@pytest.mark.parametrize("loop", [InLoader, InForward, InBackward, AfterTheLoop])
def test_the_rank_that_hangs_is_named_with_its_stack(ranks, loop):
    assert_blames_rank_1(ranks(train, loop, report_after=0, abort_after=2, deadline=40))


def test_it_is_named_before_nccl_aborts_the_rank_that_waits(ranks):
    assert_blames_rank_1(ranks(train, InLoader, timeout=12, deadline=40))


class Late(Loop):
    def edit(self, batch):
        if self.at(2, rank=1):
            hang(3)


def be_late(rank):
    gpus.join(rank)
    assert Loop(guarded=False).train() == Late(report_after=1).train()


def test_a_rank_that_is_only_late_gets_a_warning(ranks):
    job = ranks(be_late)
    assert job.results
    stalls = [each for rank in (0, 1) for each in job.findings(rank) if each.rule == "rank-stalled"]
    assert {(each.severity, each.rank) for each in stalls} == {("warning", 1)}


def compile_slowly(_gradient):
    """As torch.compile does with the backward graph, in the first step."""
    end = time.monotonic() + 3
    while time.monotonic() < end:
        json.loads(json.dumps(list(range(5000))))
        time.sleep(0.002)


class CompilingInBackward(Loop):
    def edit(self, batch):
        if self.at(0):
            self.net.head.bias.register_hook(compile_slowly)


def compile_in_backward(rank):
    gpus.join(rank, None)
    Loop(guarded=False).train(1)
    CompilingInBackward(report_after=1, abort_after=2).train(1)


def test_work_on_autograds_thread_is_not_a_stall(ranks):
    assert_quiet(ranks(compile_in_backward, size=1))
