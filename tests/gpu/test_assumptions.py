"""What the guard takes a GPU to do. Passing on real ones is what makes the simulator worth believing."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from testing import gpus


def run_ahead(rank):
    gpus.join(rank, None)

    def compute(seconds):
        torch.manual_seed(0)
        gpus.keep_busy(seconds)
        values = torch.rand(8, device="cuda").add_(1)
        return torch.cat([values, torch.nn.functional.dropout(values)]).cumsum(0)

    expected = compute(0).tolist()  # loading a kernel for the first time may wait for the device
    stream, result = torch.cuda.current_stream(), compute(1)
    with ThreadPoolExecutor() as other_thread, gpus.reads() as reads:
        idle_meanwhile = other_thread.submit(lambda: time.sleep(0.1) or stream.query())
        assert result.tolist() == expected
    assert not idle_meanwhile.result() and stream.query() and len(reads) == 1


def test_the_host_runs_ahead_and_another_thread_can_see_that_it_waits(ranks):
    assert ranks(run_ahead, size=1).results


def backward_thread(rank):
    gpus.join(rank, None)
    threads, weight = [], torch.ones(1, device="cuda", requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_ident()))
    (2 * weight).backward()
    assert threads != [threading.get_ident()]


def test_backward_runs_on_another_thread(ranks):
    assert ranks(backward_thread, size=1).results


def wait_for_late_peer(rank, timeout, delay):
    gpus.join(rank, timeout=60)
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    assert (total * 2).item() == 4
    group = dist.new_group(timeout=timedelta(seconds=timeout))
    assert group._get_backend(torch.device("cuda")).options._timeout.total_seconds() == timeout
    dist.all_reduce(torch.ones(1, device="cuda"), group=group)
    torch.cuda.synchronize()
    start = time.monotonic()
    time.sleep(delay * rank)
    dist.all_reduce(total, group=group)
    doubled = total * 2
    assert rank or not torch.cuda.current_stream().query()
    assert group._get_backend(total.device)._get_sequence_number_for_group() == 2
    group._wait_for_pending_works()
    assert time.monotonic() - start > delay / 2 and doubled.item() == 8


def test_a_collective_returns_at_once_and_the_next_read_waits(ranks):
    assert ranks(wait_for_late_peer, 60, 1).results


@pytest.mark.slow
def test_a_rank_that_waits_past_the_timeout_is_aborted(ranks):
    job = ranks(wait_for_late_peer, 5, 600, frozen=[1], deadline=150)
    assert job.codes[0] == -signal.SIGABRT and "collective operation timeout" in job.output(), job.outputs


def fail_late(rank, fault, words):
    gpus.join(rank, None)
    kept = torch.ones(1, device="cuda")
    (kept.add_(1)[torch.zeros(1, dtype=torch.long, device="cuda")] + 1).item()
    gpus.keep_busy(0.5)
    fault()
    kept.add_(1)
    stream = torch.cuda.current_stream()
    for call in (kept.item, kept.cpu, kept.neg, torch.cuda.synchronize, stream.query, torch.cuda.get_rng_state):
        with pytest.raises(RuntimeError, match=f"CUDA error: {words}"):
            call()
    assert torch.cuda.max_memory_allocated()
    os._exit(7)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(gpus.fail_an_assert, "device-side assert triggered"), (gpus.access_illegally, "an illegal memory access")],
)
def test_a_fault_shows_at_a_later_call_and_at_all_after_it(ranks, fault, words):
    job = ranks(fail_late, fault, words, size=1)
    assert job.codes == [7], job.outputs
