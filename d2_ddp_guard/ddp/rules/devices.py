"""Is each rank on a device of its own? Pure functions of plain facts, so they are tested without a GPU."""

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.words import counted

DEVICE_MISMATCH = Rule(
    "device-mismatch",
    "error",
    cause="Parameters are not on the rank's device, two NCCL ranks share a GPU, or there are more ranks than GPUs.",
    unguarded="`all tensors must be on devices[0]`, `Duplicate GPU detected`, `invalid device ordinal`, or "
    "GPU 0 runs out of memory.",
)


def check_gpu_count(ranks: int, gpus: int) -> list[Finding]:
    if ranks <= gpus:
        return []
    return [
        DEVICE_MISMATCH.finding(
            f"{counted(ranks, 'rank')} would run on this machine, but it shows {counted(gpus, 'GPU')}",
            fix=f"start at most {counted(gpus, 'rank')} here (--num-gpus), or check CUDA_VISIBLE_DEVICES",
        )
    ]
