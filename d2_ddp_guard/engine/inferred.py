"""The driver of a loop that tells the guard nothing: steps are inferred from the model's calls and backward."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from d2_ddp_guard.core import not_checked
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.engine.optimizers import gradients_of
from d2_ddp_guard.pytorch.torch_private import never_compiled
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.model import unwrap
from d2_ddp_guard.step.state import Setup

_MOST_FORWARDS_IN_A_STEP = 8
_MOST_UPDATES_OF_A_FORWARD = 3


class InferredDriver:
    """A forward that records a graph begins a step, backward checks it, and the update or the next step ends it.

    It handles no exception, since the script may mean to: one that nothing catches reaches the guard by itself.
    """

    def __init__(self, guard: Guard, model: torch.nn.Module, adapter: Adapter | None = None, **setup: Any) -> None:
        """On all of the guard's ranks."""
        self.guard, (self.wrapper, self.module) = guard, unwrap(model)
        self.iteration: Callable[[], int | None] = lambda: None
        self.is_busy = False
        """Inside the model or a backward pass: a call made from there is not the loop's."""
        self._owner = os.getpid(), threading.get_ident()
        self._is_open = self._had_backward = self._is_training = self._has_new_batch = False
        self._forwards, self.has_seen_a_forward = 0, False
        self._updates_since_forward = 0
        self._has_unclaimed_backward = False
        """A backward pass has run outside this model's steps. It may have reached the model by an unseen call."""
        guard.start(Setup(is_inferred=True, **setup))
        guard.attach(model, adapter)

    @property
    def is_on_this_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    @property
    def sees_the_loop(self) -> bool:
        """A diagnosis, another thread and a forked worker also call the model."""
        return not (self.is_busy or self.guard.is_diagnosing) and self.is_on_this_thread

    @property
    def is_in_a_step(self) -> bool:
        return self._forwards > 0

    def forward(self, function: Callable[..., Any], call: Call) -> Any:
        if not (self.sees_the_loop and self._before_forward()):
            return function(*call.arguments, **call.keywords)
        with self._inside():
            return self.guard.forward(function, call, screens=self.module.training)

    def backward(self, run: Callable[[], Any], loss: Any) -> None:
        self.before_backward()
        with self._inside():
            run()
        self.after_backward(loss)

    def before_backward(self) -> None:
        """If the ranks reduce in this pass, all must be in a step for its vote, whatever each has done since."""
        if self.wrapper is not None and not self._is_open:
            self._begin()

    def after_backward(self, loss: Any) -> None:
        if self._forwards or (self._is_open and self.guard.had_backward):
            self._had_backward = True
            self.guard.after_backward(total=loss, logged_as=["loss"])
        else:
            self._has_unclaimed_backward = True
            self.end_step()

    def takes_backward(self) -> bool:
        """False if the script has caught this model's stop, since the pass may well be the next model's."""
        if self.guard.is_stopped:
            self._is_open, self._forwards, self._has_unclaimed_backward = False, 0, True
            return False
        return True

    def before_update(self, optimizer: torch.optim.Optimizer, *, has_closure: bool) -> None:
        """Makes a step of an update whose forward pass was not seen, so that its gradients are still checked."""
        if has_closure:  # a new trial may begin here, before its first forward pass
            self._start_afresh_if_stopped()
        is_unseen, self._has_unclaimed_backward = self._has_unclaimed_backward and not self._is_open, False
        if is_unseen and gradients_of(optimizer):
            self._start_afresh_if_stopped()
            self._begin()
            self._had_backward = True
            self.guard.after_backward()

    def after_update(self) -> None:
        """The step's state stays, for another optimizer and for an exception."""
        if self._is_open and self._had_backward:
            self._is_open, self._forwards = False, 0
            self.guard.leave_loop()
            self._updates_since_forward += 1
            if self._updates_since_forward == _MOST_UPDATES_OF_A_FORWARD + 1 and self.has_seen_a_forward:
                why = (
                    "the loop now trains through a compiled, traced or cloned form of the model, whose calls are unseen"
                )
                fix = "none is needed: its gradients are still checked before each update"
                self.guard.preflight.report(
                    [not_checked("boxes, labels, losses and the cause of a bad step", why, fix)]
                )

    def loading(self) -> AbstractContextManager[None]:
        self._has_new_batch = True
        return self.guard.loading() if self.module.training and torch.is_grad_enabled() else nullcontext()

    def end_step(self) -> None:
        was_open, self._is_open, self._forwards = self._is_open, False, 0
        if was_open:
            self.guard.end_step() if self._had_backward or self._is_training else self.guard.cancel_step()
            self.guard.leave_loop()

    def deactivate(self) -> None:
        """To another guard. This rank may be alone in it."""
        self._is_training = False
        if not self.guard.is_stopped:
            self.end_step()
        self.guard.close(wait=False)

    @never_compiled
    def _before_forward(self) -> bool:
        """Whether this forward belongs to a step."""
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in self.module.parameters())):
            if self._had_backward and not (self.module.training or self.guard.is_stopped):  # an evaluation
                self.end_step()
            return False
        self._start_afresh_if_stopped()
        # A loss and then a new batch: the loop has passed over the last one, as it may for a NaN.
        is_passed_over = self._has_new_batch and self.guard.has_losses
        is_over = self._had_backward or is_passed_over or self._forwards >= _MOST_FORWARDS_IN_A_STEP
        if is_over or not self._is_training:
            self.end_step()
        if not self._is_open:
            self._begin()
        self._forwards, self._has_new_batch, self._is_training = self._forwards + 1, False, self.module.training
        self.has_seen_a_forward, self._has_unclaimed_backward, self._updates_since_forward = True, False, 0
        return True

    def _start_afresh_if_stopped(self) -> None:
        if self.guard.is_stopped and self.guard.start_afresh_if_stopped():
            self._is_open, self._forwards = False, 0

    def _begin(self) -> None:
        self.guard.begin_step(self.iteration())
        self._is_open, self._had_backward, self._is_training, self._forwards = True, False, False, 0

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception) and self._is_open:
                self.guard.note_exception(error)
            self._is_open, self._forwards = False, 0
            self.guard.leave_loop()
            raise
        finally:
            self.is_busy = False
