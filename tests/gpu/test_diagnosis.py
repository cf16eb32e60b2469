"""A value that is not finite is traced on the GPU, and replayed on the CPU."""

import pytest
import torch

from d2_ddp_guard.cli.main import main
from d2_ddp_guard.stored.runs import read_run, run_path
from testing import gpu_loop, gpus
from testing.gpu_loop import Loop
from tests.gpu.outcomes import the_cause, words_of


class DividingByZero(Loop):
    def edit(self, batch):
        if self.at(2, rank=1):
            batch["counts"][3] = 0


def divide_by_zero(rank, **options):
    gpus.join(rank)
    return DividingByZero(**options).train()


@pytest.mark.parametrize("precision", [None, torch.bfloat16], ids=str)
def test_the_line_and_the_image_are_found_and_the_step_replays(ranks, capsys, precision):
    job = ranks(divide_by_zero, precision=precision)
    cause = the_cause(job)
    assert (cause.rule, cause.rank, cause.iteration) == ("loss-not-finite", 1, 2)
    assert "/ counts" in words_of(cause) and [each["image_in_batch"] for each in cause.examples] == [3]
    assert main(["replay", str(job.folder / "out"), "--build", f"{gpu_loop.__file__}:build"]) == 1
    assert "/ counts" in capsys.readouterr().out


def test_all_ranks_can_skip_the_step(ranks):
    job = ranks(divide_by_zero, on_bad_step="skip")
    first, second = job.results
    assert first.weights["head.weight"] == second.weights["head.weight"]
    assert [each.skipped for each in read_run(run_path(job.folder / "out", 0)).history] == [0, 0, 1, 0, 0]


class Sampler(torch.nn.Linear):
    """Fails when it draws the one zero, as a detector that samples its anchors might."""

    def forward(self, values):
        drawn = torch.randperm(values.shape[1], device=values.device)[:1]
        return {"loss": super().forward(values[:, drawn].log()).sum()}


class Sampling(Loop):
    def build(self):
        return Sampler(1, 1)

    def batches(self, steps):
        return ({"values": torch.arange(50.0)[None]} for _ in range(steps))


def sample(rank, device):
    Sampling(device=device).train(2000)


def test_a_step_that_samples_fails_again(ranks):
    assert ".log()" in words_of(the_cause(ranks(sample, "cuda:0", size=1)))


@pytest.mark.usefixtures("two_gpus")
def test_it_does_on_a_gpu_that_is_not_the_current_one(ranks):
    assert ".log()" in words_of(the_cause(ranks(sample, "cuda:1", size=1)))


def train_on_second_gpu(rank):
    Loop(device="cuda:1").train()
    return torch.cuda.max_memory_allocated(0)


@pytest.mark.usefixtures("two_gpus")
def test_the_memory_on_record_is_that_of_the_models_gpu(ranks):
    job = ranks(train_on_second_gpu, size=1)
    assert job.results == [0] and read_run(run_path(job.folder / "out", 0)).peak_memory > 0
