"""Drives a `Session` from a loop that tells the guard nothing, by inferring steps from forward and backward."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from d2_ddp_guard.core import not_checked
from d2_ddp_guard.engine.optimizers import gradients_of
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.pytorch.torch_private import is_capturing, never_compiled
from d2_ddp_guard.runtime.boundary import contained
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.model import unwrap
from d2_ddp_guard.step.state import Loop, Setup

_MOST_FORWARDS_IN_A_STEP = 8
_MOST_UPDATES_OF_A_FORWARD = 3
_requires_grad = attrgetter("requires_grad")


class InferredDriver:
    """Begins a step at a forward that records a graph, checks it after backward, and ends it at the update.

    `following.py` or a trainer's callback tells it of those calls. It handles no exception, since the script may mean
    to: one that nothing catches reaches the guard through the excepthook.
    """

    def __init__(
        self, session: Session, model: torch.nn.Module, adapter: Adapter | None = None, setup: Setup | None = None
    ) -> None:
        """Attaches `model` to the session, so all of the session's ranks must call it."""
        self.session = session
        self.wrapper, self.module = unwrap(model)
        self.iteration: Callable[[], int] | None = None
        """Returns the trainer's own count of steps, if there is one."""
        self.is_busy = False
        """True inside the model or a backward pass. A call that is made from there is not the loop's."""
        self.has_seen_a_forward = False
        self._boundary = session.boundary
        self.owner = os.getpid(), threading.get_ident()
        """The process and the thread whose loop this drives."""
        # What the current step has shown so far.
        self._forwards = 0
        self._had_backward = False
        self._is_training = False
        self._has_new_batch = False
        self._updates_since_forward = 0
        self.has_unclaimed_backward = False
        """True if a backward pass has run outside this model's steps. It may have reached it by an unseen call."""
        session.start(setup or Setup(loop=Loop.INFERRED))
        session.attach(model, adapter)

    @property
    def is_on_this_thread(self) -> bool:
        return self.owner == (os.getpid(), threading.get_ident())

    @property
    def sees_the_loop(self) -> bool:
        """True if the current call is the loop's own. A diagnosis, a thread or a worker may call the model too."""
        return not (self.is_busy or self.session.progress.is_diagnosing) and self.is_on_this_thread

    @property
    def awaits_backward(self) -> bool:
        """True if the model has been called in the current step."""
        return self._forwards > 0 and self.session.progress.in_step

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Wraps a call of the model. Like `backward`, it must run through `session.boundary.around`."""
        if not (self.sees_the_loop and self._before_forward()):
            return function(*arguments, **keywords)
        self.is_busy = True
        try:
            return self.session.forward(function, Call(arguments, keywords), screens=self.module.training)
        except BaseException as error:
            self._leave_by(error)
            raise
        finally:
            self.is_busy = False

    def backward(self, loss: Any, run: Callable[[], Any]) -> None:
        """Wraps a backward pass."""
        # If the ranks reduce in this pass, all must be in a step for its vote, whatever each has done since.
        if self.wrapper is not None and not self.session.progress.in_step:
            self._begin()
        self.is_busy = True
        try:
            run()
        except BaseException as error:
            self._leave_by(error)
            raise
        finally:
            self.is_busy = False
        self.after_backward(loss)

    def after_backward(self, loss: Any) -> None:
        """Checks the step if the pass was this model's, and otherwise ends the step. It must run in the boundary."""
        if self.session.progress.in_step and (self._forwards or self.session.step.had_backward):
            self._had_backward = True
            self.session.after_backward(total=loss, logged_as=["loss"])
        else:
            self.has_unclaimed_backward = True
            self.end_step()

    @contained
    def leave_after_stop(self) -> None:
        """Leaves the loop at a backward pass after a stop that the script caught. It may be the next model's pass."""
        self.has_unclaimed_backward = True
        self.session.leave_loop()

    @contained
    def before_update(self, optimizer: torch.optim.Optimizer, *, has_closure: bool) -> None:
        """Makes a step of an update whose forward pass was not seen, so that its gradients are still checked."""
        if has_closure:  # a new trial may begin here, before its first forward pass
            self.session.start_afresh_if_stopped()
        is_unseen = self.has_unclaimed_backward and not self.session.progress.in_step
        self.has_unclaimed_backward = False
        if is_unseen and gradients_of(optimizer):
            self.session.start_afresh_if_stopped()
            self._begin()
            self._had_backward = True
            self.session.after_backward()

    @contained
    def after_update(self) -> None:
        """Leaves the step, but keeps its state for another optimizer and for an exception."""
        if not (self.session.progress.in_step and self._had_backward):
            return
        self.session.leave_loop()
        self._updates_since_forward += 1
        if self._updates_since_forward == _MOST_UPDATES_OF_A_FORWARD + 1 and self.has_seen_a_forward:
            what = "boxes, labels, losses and the cause of a bad step"
            why = (
                "the loop now trains through a compiled, traced or cloned form of the model, whose forward calls the "
                "guard cannot see"
            )
            fix = "none is needed: its gradients are still checked before each update"
            self.session.preflight.report([not_checked(what, why, fix)])

    def loading(self) -> AbstractContextManager[None]:
        """Returns a context for the wait for a batch."""
        self._has_new_batch = True
        is_for_training = self.module.training and torch.is_grad_enabled() and not self._boundary.is_off
        return self.session.loading() if is_for_training else nullcontext()

    @contained
    def end_step(self) -> None:
        """Ends the current step, if there is one. One that has only run a model in eval mode is not counted."""
        if self.session.progress.in_step:
            self.session.end_step() if self._had_backward or self._is_training else self.session.cancel_step()
            self.session.leave_loop()

    def deactivate(self) -> None:
        """Closes the session, because another guard takes over. It waits for no rank, as this one may be alone."""
        self._is_training = False
        if not self.session.is_stopped:
            self.end_step()
        self.session.close(wait=False)

    @never_compiled
    def _before_forward(self) -> bool:
        """Begins or continues a step for this forward. Returns False if it belongs to none."""
        session = self.session
        if is_capturing():  # into a CUDA graph, which any read from the device would spoil
            return False
        if not (torch.is_grad_enabled() and any(map(_requires_grad, self.module.parameters()))):
            if self._had_backward and not (self.module.training or session.is_stopped):  # an evaluation
                self.end_step()
            return False
        session.start_afresh_if_stopped()
        # A loss and then a new batch: the loop has passed over the last one, as it may for a NaN.
        is_passed_over = self._has_new_batch and bool(session.step.losses)
        is_over = self._had_backward or is_passed_over or self._forwards >= _MOST_FORWARDS_IN_A_STEP
        goes_on = session.progress.in_step
        if goes_on and (is_over or not self._is_training):
            self.end_step()
            goes_on = session.progress.in_step
        if not goes_on:
            self._begin()
        self._forwards += 1
        self._is_training = self.module.training
        self._has_new_batch = self.has_unclaimed_backward = False
        self._updates_since_forward = 0
        self.has_seen_a_forward = True
        return True

    def _begin(self) -> None:
        self.session.begin_step(self.iteration() if self.iteration else None)
        self._had_backward = self._is_training = False
        self._forwards = 0

    def _leave_by(self, error: BaseException) -> None:
        """Leaves the step for an exception in a forward or a backward pass. The exception is the script's to handle."""
        if isinstance(error, Exception) and self.session.progress.in_step:
            self.session.note_exception(error)
        self.session.leave_loop()
