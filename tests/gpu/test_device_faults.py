"""A kernel's fault shows at some later call, perhaps one of the guard's, and after it the device is lost."""

import os
import signal

import pytest
import torch.distributed as dist

from d2_ddp_guard import Guard
from d2_ddp_guard.cli.main import main
from d2_ddp_guard.engine.guard import session_of
from testing import gpu_loop, gpus
from testing.gpu_loop import CLASSES, Loop
from tests.gpu.outcomes import the_cause, words_of


def last_rank():
    return dist.get_world_size() - 1 if dist.is_initialized() else 0


class BadClass(Loop):
    """The guard does not know these targets, so it cannot keep the class from the device."""

    lag = 0.0

    def edit(self, batch):
        if self.at(2, rank=last_rank()):
            batch["classes"][1] = CLASSES
            self.net.in_forward = lambda: gpus.keep_busy(self.lag)


class BadClassSeenLate(BadClass):
    """The host is past backward by then, so the guard's own read is the first call to fail."""

    lag = 1.0


class IllegalAccess(Loop):
    def after_backward(self):
        if self.at(2, rank=last_rank()):
            gpus.access_illegally()


def train(rank, loop, backend):
    gpus.join(rank, backend)
    loop().train()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("loop", "words"),
    [(BadClass, "assert"), (BadClassSeenLate, "assert"), (IllegalAccess, "illegal memory access")],
)
def test_one_finding_says_that_the_stack_is_not_the_cause(ranks, loop, words, size):
    job = ranks(train, loop, "nccl" if size > 1 else None, size=size)
    cause = the_cause(job, dead=[1] if job.codes[1:] == [-signal.SIGABRT] else [])  # by NCCL's watchdog
    if job.codes[1:] == [-signal.SIGABRT] and "died" in cause.message:  # before the rank itself had told of the fault
        assert cause.rank == 1 and "CUDA_LAUNCH_BLOCKING=1" in cause.fix and words in job.output(1), job.outputs
        return
    assert (cause.rank, cause.iteration) == (size - 1, 2) and job.rules(size - 1) == [cause.rule], job.outputs
    assert all(each in words_of(cause) for each in (words, "stack", "CUDA_LAUNCH_BLOCKING=1")), job.outputs


@pytest.mark.parametrize(
    "text", ["CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling", "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"]
)
def test_a_library_that_meets_the_fault_first_has_words_of_its_own(text):
    with pytest.raises(RuntimeError), Guard() as guard:
        session_of(guard).begin_step()
        raise RuntimeError(text)
    assert "CUDA_LAUNCH_BLOCKING=1" in guard.findings[-1].fix


class BadClassOnTheHost(BadClassSeenLate):
    """The wrapper moves the batch, so the guard has seen it where it can still be read."""

    def take_step(self, batch):
        super().take_step({name: each.cpu() for name, each in batch.items()})


def train_unaborted(rank):
    os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] = "0"
    train(rank, BadClassOnTheHost, "nccl")


def test_a_replay_on_the_cpu_finds_the_line(ranks, capsys):
    job = ranks(train_unaborted, size=1, deadline=40)
    the_cause(job)
    assert main(["replay", str(job.folder / "out"), "--build", f"{gpu_loop.__file__}:build"]) == 1
    said = capsys.readouterr().out
    assert f"Target {CLASSES} is out of bounds" in said and "cross_entropy" in said


def train_with_no_context(rank):
    gpus.join(rank, None)
    loop = BadClassSeenLate()
    for batch in loop.guard.steps(loop.load(5)):
        loop.take_step(batch)


def test_a_single_process_needs_no_with(ranks):
    assert "CUDA_LAUNCH_BLOCKING=1" in words_of(the_cause(ranks(train_with_no_context, size=1)))
