"""Each read drains the device's queue, so the guard may add one to a step."""

import pytest
import torch

from testing import gpus
from testing.gpu_loop import Loop


class Counting(Loop):
    def __init__(self, **options):
        super().__init__(**options)
        self.reads = []

    def take_step(self, batch):
        with gpus.reads() as reads:
            super().take_step(batch)
        self.reads.append(reads)


def added_reads(rank, most=1, **options):
    gpus.join(rank)
    ours, stock = Counting(**options), Counting(guarded=False, **options)
    scale = ours.train(6).scale
    stock.train(6)
    # The first steps take stock of the model.
    for mine, theirs in zip(ours.reads[2:], stock.reads[2:], strict=True):
        assert len(mine) <= len(theirs) + most, (mine, theirs)
    return scale


@pytest.mark.parametrize("precision", [None, torch.float16], ids=str)
def test_a_healthy_step(ranks, precision):
    assert ranks(added_reads, precision=precision).results


def test_a_step_that_the_scaler_skips(ranks):
    """The second read names the parameters."""
    assert ranks(added_reads, most=2, precision=torch.float16, scale=2.0**40).results == [2.0**34] * 2
