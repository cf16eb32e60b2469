"""Has a rank that has run out of batches under `join()` take part in the wrapper's vote, as it does in each bucket."""

from typing import Any

from torch.distributed.algorithms.join import JoinHook

from d2_ddp_guard.ddp.controller import ReducerController
from d2_ddp_guard.runtime.boundary import Boundary, contained


class GuardedJoinHook(JoinHook):
    """Wraps DDP's own join hook."""

    def __init__(self, stock: JoinHook, ddp: Any, controller: ReducerController, boundary: Boundary) -> None:
        self._boundary = boundary
        self._stock, self._ddp, self._controller = stock, ddp, controller

    def main_hook(self) -> None:
        """Matches the collectives of one forward and backward of the ranks that still train."""
        self._boundary.call(self._controller.before_forward_of_others)
        self._stock.main_hook()
        if self._ddp.require_forward_param_sync:  # the stock hook has learnt whether they reduce
            self._vote()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._boundary.call(self._controller.begin_joining)
        self._stock.post_hook(is_last_joiner)

    @contained
    def _vote(self) -> None:
        self._controller.vote_alone(self._controller.usage.ballot_of_joined())
