"""Each test here is written once. It runs on the machine's GPUs, or on simulated ones where there are none."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from testing.fakecuda import build
from testing.jobs import ENVIRONMENT, Zygote

HERE = Path(__file__).parent
# What the guard still gets wrong. Some of these hang until their deadline, so only `--runxfail` runs them.
KNOWN_FAULTS = (
    "test_one_finding_says_that_the_stack_is_not_the_cause",
    "test_a_replay_on_the_cpu_finds_the_line",
    "test_it_does_on_a_gpu_that_is_not_the_current_one",
    "test_the_memory_on_record_is_that_of_the_models_gpu",
    "test_the_rank_that_hangs_is_named_with_its_stack[InForward]",
    "test_the_rank_that_hangs_is_named_with_its_stack[InBackward]",
    "test_the_rank_that_hangs_is_named_with_its_stack[AfterTheLoop]",
    "test_it_is_named_before_nccl_aborts_the_rank_that_waits",
    "test_work_on_autograds_thread_is_not_a_stall",
    "test_training_goes_on_where_gloo_finds_no_interface",
    "test_running_out_of_memory_once_turns_no_check_off",
    "test_gradients_that_were_unscaled_are_not_unscaled_again[None]",
    "test_an_overflow_in_forward_is_put_down_to_float16",
    "test_a_step_that_the_scaler_skips",
)


@dataclass(frozen=True)
class Machine:
    gpus: int
    is_simulated: bool
    environment: dict


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(HERE):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.xdist_group("gpu"))  # one zygote for all
            if item.name.startswith(KNOWN_FAULTS):
                item.add_marker(pytest.mark.xfail(reason="a known fault", run=False))


@pytest.fixture(scope="session")
def machine(pytestconfig):
    if torch.cuda.is_available():
        # The zygote's imports may ask for GPUs, and a process that has asked the driver cannot fork.
        real = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return Machine(torch.cuda.device_count(), False, {**ENVIRONMENT, **real})
    if pytestconfig.getoption("--real-gpus"):
        pytest.exit(f"torch {torch.__version__} sees no GPU; `make test` runs these tests on simulated ones", 1)
    if obstacle := build.obstacle():
        pytest.skip(f"there is no GPU, and {obstacle}")
    return Machine(2, True, build.environment(ENVIRONMENT))


@pytest.fixture(scope="session")
def zygote(machine):
    zygote = Zygote("pytest", "torchvision", environment=machine.environment)
    yield zygote
    zygote.close()


@pytest.fixture
def ranks(ranks):
    """Each rank calls `gpus.join` itself."""
    return partial(ranks, joined=False)


@pytest.fixture
def two_gpus(machine):
    if machine.gpus < 2:
        pytest.skip("needs two GPUs")
