"""Each test here is written once. It runs on the machine's GPUs, or on simulated ones where there are none."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from testing.fakecuda import build
from testing.jobs import ENVIRONMENT, Zygote

HERE = Path(__file__).parent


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
