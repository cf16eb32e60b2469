"""The proof of a deadlock, on counts alone."""

import pytest

from d2_ddp_guard.distributed.rules.collectives import (
    GRADIENTS,
    JOIN,
    Channel,
    CollectiveCall,
    RankSnapshot,
    deadlock,
    is_deadlock,
)

BARRIER = CollectiveCall(5, "dist.barrier", "save (train.py:9)", "barrier")
SUM = CollectiveCall(5, "dist.all_reduce", "log (train.py:4)", "all_reduce", "1 float", "[1] float32")
LONGER_SUM = SUM._replace(signature="2 float", tensor="[2] float32")
COPY = CollectiveCall(5, "dist.broadcast", "load (train.py:2)", "broadcast")
BUCKETS = CollectiveCall(5, GRADIENTS, "train (train.py:20)")


def inside(call, members=(0, 1), **fields):
    return Channel(call.number, 0, [call], 1, list(members), call.number, bool(call.operation), **fields)


def job(*channels):
    return {rank: RankSnapshot(channels=each) for rank, each in enumerate(channels)}


@pytest.mark.parametrize(
    "snapshots",
    [
        job({"a": inside(BARRIER)}, {"a": inside(BUCKETS)}),
        job({"a": inside(SUM)}, {"a": inside(LONGER_SUM)}),
        job({"a": inside(SUM), "b": Channel(4)}, {"a": Channel(4), "b": inside(SUM)}),
        job({"new": inside(CollectiveCall(0, "dist.new_group")), "a": Channel(4)}, {"a": inside(BUCKETS)}),
    ],
    ids=["operations", "sizes", "groups", "a group that one rank lacks"],
)
def test_ranks_that_can_never_meet(snapshots):
    assert is_deadlock(snapshots) and deadlock(snapshots).rule == "collective-mismatch"


@pytest.mark.parametrize(
    "snapshots",
    [
        job({"a": inside(SUM)}, {"a": inside(SUM._replace(site="elsewhere"))}),
        job({"a": inside(BUCKETS)}, {"a": inside(BUCKETS._replace(number=7))}),
        job({"a": inside(SUM)}, {"a": inside(SUM._replace(number=6))}),
        job({"a": inside(SUM._replace(name=JOIN))}, {"a": inside(BUCKETS)}),
        job({"a": inside(SUM), "b": Channel(4)}, {"a": Channel(5, calls=[SUM]), "b": inside(BARRIER)}),
        job({"a": inside(SUM), "b": Channel(4)}, {"a": Channel(4, base=2), "b": inside(BARRIER)}),
        job({"a": inside(SUM, (0, 2)), "b": Channel(4)}, {"b": inside(BARRIER)}),
        job({"a": inside(COPY, (0, 1, 2)), "b": Channel(4)}, {"a": Channel(4), "b": inside(BARRIER)}),
        job({"a": inside(SUM, unless="any"), "b": Channel(4)}, {"any": Channel(1), "b": inside(BARRIER)}),
        job({"a": inside(SUM), "b": Channel(4)}, {"a": Channel(99, known_from=35), "b": inside(BARRIER)}),
    ],
    ids=[
        "one slow transfer",
        "one rank has queued more",
        "one rank is a call ahead",
        "a rank that has joined stands in",
        "the other rank's part is under way",
        "counts that may not agree",
        "a rank outside the job",
        "a root outside the job",
        "a receive from any rank",
        "a call that is no longer on record",
    ],
)
def test_ranks_that_may_yet(snapshots):
    assert not is_deadlock(snapshots)


def test_512_ranks_read_like_two():
    snapshots = job(*({"a": inside(BARRIER if rank == 7 else BUCKETS, range(512))} for rank in range(512)))
    finding = deadlock(snapshots)
    assert is_deadlock(snapshots) and finding.rank == 7
    assert finding.evidence[:2] == (
        "rank 7 reached dist.barrier in save (train.py:9)",
        "ranks 0-6, 8-511 reached DDP's all-reduce of gradients in train (train.py:20)",
    )
