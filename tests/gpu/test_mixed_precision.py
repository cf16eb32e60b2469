"""A `GradScaler`, and float16."""

import pytest
import torch

from d2_ddp_guard.stored.runs import read_run, run_path
from testing import gpus
from testing.gpu_loop import Loop
from tests.gpu.outcomes import the_cause, words_of


class Clipping(Loop):
    def after_backward(self):
        self.scaler.unscale_(self.optimizer)
        self.norm = torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1e9).item()


def last_norm(rank, backend):
    gpus.join(rank, backend)
    loop = Clipping(precision=torch.float16)
    loop.train()
    return loop.norm


@pytest.mark.parametrize("backend", [None, "nccl"])
def test_gradients_that_were_unscaled_are_not_unscaled_again(ranks, backend):
    job = ranks(last_norm, backend, size=1)
    (norm,) = job.results
    assert read_run(run_path(job.folder / "out", 0)).history[-1].gradient_norm == pytest.approx(norm, rel=0.01)


class Overflowing(Loop):
    def edit(self, batch):
        if self.at(2):
            with torch.no_grad():
                self.net.middle.weight *= 1e3
                self.net.branch.weight *= 1e3


def overflow(rank, **settings):
    gpus.join(rank, None)
    Overflowing(precision=torch.float16, **settings).train(3)


def test_an_overflow_in_forward_is_put_down_to_float16(ranks):
    job = ranks(overflow, size=1)
    assert len(job.findings()) == 1 and "float16" in words_of(job.findings()[0]), job.outputs


def test_a_diagnosis_proves_it(ranks):
    cause = the_cause(ranks(overflow, stop=["loss-not-finite"], size=1))
    assert "in bfloat16 the step is finite" in words_of(cause)
