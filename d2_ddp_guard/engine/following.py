"""Follows the calls into torch from which steps are inferred, and passes them to the drivers.

Nothing here shows in a model: its class, its hooks, its copies and its pickles are stock's.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from d2_ddp_guard.core import say_unguarded
from d2_ddp_guard.core.weak import WeakRoster, weak
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine import optimizers
from d2_ddp_guard.engine.inferred import InferredDriver
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.runtime import module_calls, patches
from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.runtime.global_hooks import add_global_hook
from d2_ddp_guard.runtime.registry import Holder
from d2_ddp_guard.step.model import unwrap
from d2_ddp_guard.step.plain import loaded
from d2_ddp_guard.step.state import Loop


class ModelSearch(Protocol):
    """Looks for the model that a thread trains, during that thread's first backward passes."""

    def count_backward(self) -> None: ...

    def end(self) -> None: ...


class _OfThisThread(threading.local):
    search: ModelSearch | None = None


this_thread = _OfThisThread()
_followed: "WeakRoster[FollowedModel]" = WeakRoster()
_awake: "WeakRoster[FollowedModel]" = WeakRoster()
"""The followed models that do not rest. Each is told of every backward pass, batch and update."""
_PASSES_BEFORE_REST = 8
_last = threading.local()
after_each_stray_update: set[Callable[[torch.optim.Optimizer], None]] = set()
"""Each is called for an update that has gradients, and that no driver on its thread follows."""


class FollowedModel:
    """Passes the calls of one model to its driver. It lives as long as the model, or until `stop`.

    A model that the script keeps while it trains others, as for an ensemble, rests until it is called or updated again.
    """

    def __init__(self, driver: InferredDriver, model: torch.nn.Module) -> None:
        self.driver = driver
        self.model = model
        self._boundary = driver.session.boundary
        self._undo = ExitStack()
        self._patches = Holder(weak(driver.session.is_open))
        self._uses_wrapper = self.is_resting = False
        self.idle_passes = 0
        """The backward passes since the model was last called or updated."""
        self._boundary.when_off(self._undo.close)
        follow_torch(self._patches)
        for earlier in followed():
            if earlier.driver.module is driver.module:
                earlier.stop()
        _followed.add(self)
        _awake.add(self)
        self._stand_in_for(model, self._call)
        if driver.wrapper is not None and driver.wrapper.module is not model:
            self._stand_in_for(driver.wrapper.module, self._call_past_the_wrapper)
        self._stop_looking = module_calls.watch_all_calls(partial(_look_for_compiled, weakref.ref(self)))
        self._undo.callback(self._stop_looking)

    def take_if_compiled(self, module: torch.nn.Module) -> bool:
        """Follows `module` instead if it is the compiled form of the model, which a trainer may make late."""
        is_ours = module is not self.model and hasattr(module, "_orig_mod") and unwrap(module)[1] is self.driver.module
        if is_ours := is_ours and not self.driver.is_busy:
            self._undo.close()  # the compiler would trace the entries further in
            self._stand_in_for(module, self._call)
        return is_ours

    def stop(self) -> None:
        self._undo.close()
        _followed.discard(self)
        _awake.discard(self)
        self._patches.release()

    def rest(self) -> None:
        """Stops passing backward passes, batches and updates to this model's driver, until `wake` is called.

        It does nothing if the model is in a step, or if other ranks or a trainer expect it to take part in every step.
        """
        session = self.driver.session
        is_alone = self.driver.wrapper is None and not self._boundary.has_peers
        if is_alone and session.run.setup.loop is Loop.INFERRED and not session.progress.in_step:
            self.is_resting = True
            _awake.discard(self)
            session.rest()

    def wake(self) -> None:
        self.is_resting = False
        _awake.add(self)

    def _stand_in_for(self, module: torch.nn.Module, wrapper: Callable[..., Any]) -> None:
        self._undo.callback(module_calls.stand_in_for(module, partial(self._boundary.around, wrapper)))

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self.is_resting:
            if torch_private.current_backward() >= 0:  # activation checkpointing runs it again
                return function(*arguments, **keywords)
            self.wake()
        self.idle_passes = 0
        if not self._uses_wrapper and torch.is_grad_enabled():
            self._uses_wrapper = True
            self._stop_looking()
        return self.driver.forward(function, *arguments, **keywords)

    def _call_past_the_wrapper(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Handles a call of the module inside the DDP wrapper.

        Some wrappers have a step method of their own, and some loops forget the wrapper. Once a loop has trained
        through the wrapper, such a call is one rank's own business.
        """
        if self._uses_wrapper and torch.is_grad_enabled():
            return function(*arguments, **keywords)
        if torch.is_grad_enabled():
            self._stop_looking()
        return self.driver.forward(function, *arguments, **keywords)


def _look_for_compiled(followed: Callable[[], FollowedModel | None], module: torch.nn.Module, *_: Any) -> bool:
    return (alive := followed()) is not None and alive.take_if_compiled(module)


@cache
def say_unseen() -> None:
    """Says, once, that the script trains a model whose calls the guard has not seen."""
    if Comm.alone().rank == 0:
        why = "the guard saw backward passes, but no forward call of a model whose parameters are in an optimizer"
        say_unguarded("this training", f"{why}; call the model itself, or torch.compile(model) of it")


def followed() -> list[FollowedModel]:
    """Returns the followed models in the order in which they were made, which is the same on all ranks."""
    return list(_followed)


def drivers_of_this_thread() -> list[InferredDriver]:
    return [each.driver for each in _followed if each.driver.is_on_this_thread]


def is_inside_a_model() -> bool:
    """True if the current call is not the loop's own, but comes from a followed model or from a diagnosis."""
    return any(each.driver.is_on_this_thread and not each.driver.sees_the_loop for each in _awake)


def last_dataset() -> Any:
    """Returns the dataset of the loader from which this thread last took a batch."""
    return getattr(_last, "dataset", lambda: None)()


def follow_torch(holder: Holder) -> None:
    """Patches backward, the loss scale, the loaders and the optimizers, until `holder` is released."""
    holder.wrap(patches.BACKWARD, _backward_in_the_boundary)
    holder.wrap(patches.LOSS_SCALE, _scale)
    holder.wrap(patches.NEXT_BATCH, _next_batch)
    add_global_hook(holder, patches.AFTER_UPDATE, register_optimizer_step_post_hook, _after_update)
    optimizers.before_each_update.add(_before_update)
    optimizers.hook_torch(holder)


def _listening() -> list[FollowedModel]:
    """Returns this thread's models if the current call is the loop's own, and none if it comes from inside a model."""
    here, listening = (os.getpid(), threading.get_ident()), []
    for each in _awake:
        driver = each.driver
        if driver.owner == here and not driver.session.boundary.is_off:
            if driver.is_busy or driver.session.progress.is_diagnosing:
                return []
            listening.append(each)
    return [] if torch_private.is_capturing() else listening


def _backward(backward: Callable[..., None], /, tensors: Any = None, *arguments: Any, **keywords: Any) -> None:
    run = partial(backward, tensors, *arguments, **keywords)
    scaled, loss, scaler = vars(_last).pop("scaled", (None, None, None))
    if scaled is None or scaled() is not tensors:
        loss, scaler = tensors, None
    models, drivers = _listening(), []
    for each in models:
        if each.driver.session.is_stopped:
            each.driver.leave_after_stop()
        else:
            drivers.append(each.driver)
    # With several models in a step, as in a GAN, a bad term of the sum may be another's, and spoil nothing here.
    models_in_a_step = sum([each.awaits_backward for each in drivers])
    loss = loss if models_in_a_step == 1 and isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
    for driver in drivers:  # the first one's checks and vote come first
        if scaler is not None and driver.session.run.setup.scaler is not scaler:
            driver.session.use_scaler(scaler)
        run = partial(driver.session.boundary.around, partial(driver.backward, loss), run)
    run()
    for each in models if models_in_a_step else ():
        each.idle_passes += 1
        if each.idle_passes > _PASSES_BEFORE_REST:
            each.rest()
    if (search := this_thread.search) and torch_private.current_backward() < 0:
        search.count_backward()


_backward_in_the_boundary = torch_private.never_compiled(partial(shared.around, _backward))


def _scale(scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    if not torch_private.is_compiling() and isinstance(scaled, torch.Tensor) and scaled.requires_grad:
        _last.scaled = weakref.ref(scaled), outputs, scaler
    return scaled


@shared.wrapper
def _next_batch(next_batch: Callable[[Any], Any], iterator: Any) -> Any:
    with ExitStack() as loading:
        for each in _listening():
            loading.enter_context(each.driver.loading())
        _last.dataset = torch_private.dataset_behind(iterator)
        batch = next_batch(iterator)
    loaded.note_batch(iterator, batch)
    return batch


def _before_update(optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
    if not (listening := _listening()):
        return
    updated = [each for each in listening if each.driver.session.run.model.is_updated_by(optimizer)]
    # A model that rests may have been trained through a form of it whose calls are unseen.
    for each in updated or [each for each in _updated_by(optimizer) if each.is_resting]:
        if each.is_resting:
            each.wake()
        each.idle_passes = 0
        if has_closure or each.driver.has_unclaimed_backward:  # else the step has begun as usual
            each.driver.before_update(optimizer, has_closure=has_closure)


def _after_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    updated = [each for each in _listening() if each.driver.session.run.model.is_updated_by(optimizer)]
    for each in updated:
        each.driver.after_update()
    if not (updated or _updated_by(optimizer)) and optimizers.gradients_of(optimizer):
        for callback in list(after_each_stray_update):
            callback(optimizer)


def _updated_by(optimizer: torch.optim.Optimizer) -> list[FollowedModel]:
    """Returns all of this thread's models that `optimizer` trains, even those that `_listening` leaves out."""
    mine = (each for each in _followed if each.driver.is_on_this_thread)
    return [each for each in mine if each.driver.session.run.model.is_updated_by(optimizer)]
