"""Ranks meet only where the script makes them."""

import os

import pytest
import torch
import torch.distributed as dist

from d2_ddp_guard.distributed.transport import comm
from testing.scripts import Loop


def pass_over_a_batch(rank, guarded, at):
    loop, updates = Loop(guarded), 0
    for index in loop.guard.steps(range(99)):
        if (rank, index) == (1, at):
            continue
        loop.step()
        if (updates := updates + 1) == 9:
            return loop.weights


@pytest.mark.parametrize("at", [0, 3])
def test_one_rank_may_pass_over_a_batch(like_stock, at):
    like_stock(pass_over_a_batch, at)


def accumulate_unevenly(rank, guarded):
    loop = Loop(guarded)
    for index in loop.guard.steps(range(3 * (2 + rank))):
        if (index + 1) % (2 + rank):
            with loop.model.no_sync():
                loop.backward()
        else:
            loop.backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()
    return loop.weights


def step_another_optimizer(rank, guarded):
    loop, probe = Loop(guarded), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(probe.parameters(), 0.1)
    for _ in loop.guard.steps(range(3)):
        loop.model(torch.ones(4)).backward()
        if rank == 0:
            probe(torch.ones(1)).backward()
            optimizer.step()
        dist.barrier()
        loop.optimizer.step()
    return loop.weights


def train_apart(rank, guarded):
    return Loop(guarded, wrapped=False).train(2 + 3 * rank)


def close_on_either_side_of_a_barrier(rank, guarded):
    loop = Loop(guarded)
    with loop.guard:
        loop.train()
        if rank == 0:
            dist.barrier()
    if rank == 1:
        dist.barrier()


def break_after_backward(rank, guarded):
    loop = Loop(guarded)
    loop.train()  # DDP's second forward is a collective
    for _ in loop.guard.steps(range(3)):
        loop.model(torch.ones(4)).backward()
        break
    if rank == 0:
        loop.model(torch.ones(4))
    dist.barrier()


def break_alone_with_no_update(rank, guarded):
    loop = Loop(guarded)
    for _ in range(2):
        for index in loop.guard.steps(range(2 + rank)):
            loop.model(torch.ones(4)).backward()
            if index == 0:
                loop.optimizer.step()
            elif rank == 1:
                break
    return loop.weights


def use_a_closed_guard_on_one_rank(rank, guarded):
    for _ in range(2):
        loop = Loop(guarded)
        with loop.guard:
            loop.train()
        for _ in loop.guard.steps(range(2)) if rank == 0 else ():
            loop.net(torch.ones(4))


@pytest.mark.parametrize(
    "script",
    [
        accumulate_unevenly,
        step_another_optimizer,
        train_apart,
        close_on_either_side_of_a_barrier,
        break_after_backward,
        break_alone_with_no_update,
        use_a_closed_guard_on_one_rank,
    ],
)
def test_work_that_only_one_rank_does_starts_no_vote(like_stock, script):
    like_stock(script)


def train_on_a_subgroup(rank, guarded, members):
    group = dist.new_group(members)
    return Loop(guarded, group=group).train() if rank in members else None


@pytest.mark.parametrize("members", [[0, 1], [1, 2]])
def test_a_subgroup_waits_for_no_rank_outside_it(like_stock, members):
    assert "finished 3 steps on 2 ranks" in like_stock(train_on_a_subgroup, members, size=3).output(members[0])


def restart(rank):
    """The ranks of an earlier attempt have stopped, and have left their keys in the store."""
    first = Loop()
    with pytest.raises(RuntimeError, match="not finite"):
        for _ in first.guard.steps(range(2)):
            first.backward(float("nan"))
            first.optimizer.step()
    comm._open.clear()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    return Loop().train()


def test_ranks_find_each_other_after_a_restart_whatever_their_counts(ranks):
    first, second = ranks(restart, deadline=40).results
    assert first == second
