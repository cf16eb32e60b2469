"""Does `find_unused_parameters=True` work in this build of torch? Some vendors' builds assert."""

import torch
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard.dist.comm import Comm


class _HalfUsed(torch.nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        # No random initialisation: the run's random state must not move.
        self.used = torch.nn.Parameter(torch.ones(1, device=device))
        self.spare = torch.nn.Parameter(torch.ones(1, device=device))

    def forward(self) -> torch.Tensor:
        return self.used.sum()


def flag_works(like: DistributedDataParallel, comm: Comm) -> bool:
    """Collective. Tries the flag on a toy, where a failure harms nothing."""
    try:
        with torch.enable_grad():
            toy = DistributedDataParallel(
                _HalfUsed(like.device), process_group=like.process_group, find_unused_parameters=True
            )
            for _ in range(2):
                toy().backward()
        failed = toy.module.spare.grad is not None
    except (RuntimeError, AssertionError, NotImplementedError, TypeError, ValueError):
        failed = True
    return not comm.vote([failed])[0]
