"""Finds the model that a script trains: in DDP's constructor, which all ranks reach, or else from its optimizer."""

import gc
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from d2_ddp_guard.core import GuardError, Settings, errors_in, relay, say_unguarded
from d2_ddp_guard.core.weak import WeakRoster, weak
from d2_ddp_guard.ddp import forward_guard
from d2_ddp_guard.ddp.controller import TrialWrapper
from d2_ddp_guard.ddp.wrapper import GuardedDDP, check_arguments
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine import following
from d2_ddp_guard.engine.following import FollowedModel, this_thread
from d2_ddp_guard.engine.inferred import InferredDriver
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.runtime import module_calls, process
from d2_ddp_guard.runtime.boundary import Boundary, shared
from d2_ddp_guard.step.model import unwrap
from d2_ddp_guard.step.plain.adapter import PlainAdapter, UsersHints
from d2_ddp_guard.step.state import Loop, Setup

_BACKWARDS_SEARCHED = 3
_OWN_ENGINES = ("torch.distributed.fsdp", "deepspeed", "fairscale.nn.data_parallel", "colossalai")


_inferred: WeakRoster[FollowedModel] = WeakRoster()
_optimizers: WeakRoster[torch.optim.Optimizer] = WeakRoster()
_searched_for: WeakRoster[torch.optim.Optimizer] = WeakRoster()
"""The optimizers that have made an update during a search, so that another search would find nothing more."""


def build_wrapper(build: Callable[..., None], wrapper: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Wraps DDP's constructor. It first stops on the faults that would crash or hang that constructor."""
    if isinstance(wrapper, (GuardedDDP, TrialWrapper)):
        return build(wrapper, *arguments, **keywords)
    findings = installation.apply_policy(check_arguments(*arguments, **keywords))
    if errors := errors_in(findings):
        process.report_without_a_job(errors, installation.reporter(torch.distributed.get_rank()))
    return build_guarded_wrapper(build, wrapper, *arguments, **keywords)


def build_guarded_wrapper(build: Callable[..., None], wrapper: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Builds a DDP wrapper, and infers the steps of its model unless another guard is in charge."""
    build(wrapper, *arguments, **keywords)
    if installation.may_infer:
        _deactivate(lambda each: _trains_part_of(each.driver.module, wrapper))
        if list(_inferred):
            gc.collect()  # an earlier wrapper and its driver hold each other, and may have been dropped
        try:
            forward_guard.check_support(wrapper)
        except GuardError as refusal:
            say_unguarded(type(wrapper.module).__name__, refusal.findings[0].message)
        else:
            _follow(wrapper, wrapper.process_group)


def build_optimizer(build: Callable[..., None], optimizer: Any, *arguments: Any, **keywords: Any) -> None:
    """Wraps the constructor of every optimizer, and starts this thread's search for the model that it trains."""
    build(optimizer, *arguments, **keywords)
    _relay_first_optimizer()
    _optimizers.add(optimizer)
    weakref.finalize(optimizer, _deactivate_untrained).atexit = False
    _follow_loops()
    if installation.may_infer:
        this_thread.search = this_thread.search or _Search()


@cache
def _relay_first_optimizer() -> None:
    relay.note(relay.Kind.OPTIMIZER_BUILT)


def leave_group() -> None:
    """Ends the guards of DDP wrappers, when the process group is destroyed.

    A wrapper that lived on would keep the group's store, with keys that the next group would take for its own.
    """
    if any(each.driver.wrapper is not None for each in _inferred):
        _deactivate(lambda each: each.driver.wrapper is not None)
        gc.collect()


@shared.entry
def _deactivate_untrained() -> None:
    """Ends the guards of models that no optimizer holds any more.

    A model and its driver hold each other, so without this `del model, optimizer` would free no memory.
    """
    _deactivate(lambda each: each.driver.wrapper is None and each.driver.sees_the_loop and not _trainers_of(each.model))


def _trainers_of(module: torch.nn.Module) -> dict[int, int]:
    """Returns how many of the module's parameters each optimizer holds, by the optimizer's id."""
    own = set(map(id, module.parameters()))
    held = {id(each): [id(one) for group in each.param_groups for one in group["params"]] for each in _optimizers}
    return {key: count for key, ids in held.items() if (count := len(own.intersection(ids)))}


def _has_a_double(module: torch.nn.Module) -> bool:
    """True if an optimizer holds an idle copy of this module, as when a script has built its model twice."""
    own = [each for each in module.parameters() if each.requires_grad]
    if not own or unwrap(module)[0] or _is_sharded(module) or any(each.grad is None for each in own):
        return False
    held = (
        [one for group in each.param_groups for one in group["params"] if one.requires_grad] for each in _optimizers
    )
    idle = (each for each in held if not any(one.grad is not None or torch.nn.parameter.is_lazy(one) for one in each))
    return any(sorted(one.shape for one in each) == sorted(one.shape for one in own) for each in idle)


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(type(each).__module__.startswith(_OWN_ENGINES) for each in module.modules())


def _follow_loops() -> None:
    following.follow_torch(installation.patches)
    following.after_each_stray_update.add(_after_stray_update)
    installation.deactivate = _deactivate
    installation.fail = _fail


def _fail(error: BaseException) -> BaseException:
    for each in _inferred:
        if each.driver.session.boundary.has_peers:
            error = each.driver.session.fail(error)
    return error


def _after_stray_update(optimizer: torch.optim.Optimizer) -> None:
    """Searches again for the model of an optimizer that no guard covers, or else says that it is not guarded."""
    if not installation.is_in_force or installation.is_taken_care_of(optimizer):
        return
    if not installation.may_infer:
        _say_stray(type(optimizer).__name__, "the script has a Guard of its own that is off, or for another model")
    elif this_thread.search:
        _searched_for.add(optimizer)
    elif optimizer in _searched_for:
        _say_stray(type(optimizer).__name__, "this thread called no module that holds the optimizer's parameters")
    else:
        _optimizers.add(optimizer)  # a copied or unpickled one was never built
        this_thread.search = _Search()


@cache
def _say_stray(optimizer: str, why: str) -> None:
    if Comm.alone().rank == 0:
        say_unguarded(f"what one {optimizer} optimizer trains", why)


class _Search:
    """Looks for each optimizer's largest module among those that one thread calls, in the first few steps."""

    def __init__(self) -> None:
        self._seen: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._found: WeakRoster[FollowedModel] = WeakRoster()
        self._backwards = 0
        # A finalizer, since the thread may end during the search.
        self._stop_watching = weakref.finalize(self, shared.call, module_calls.watch_all_calls(weak(self._look)))

    def end(self) -> None:
        this_thread.search = None
        self._stop_watching()

    def count_backward(self) -> None:
        self._backwards += 1
        if not installation.is_in_force:
            self.end()
        elif self._backwards == _BACKWARDS_SEARCHED:
            self.end()
            drivers = following.drivers_of_this_thread()
            rebuilt = None if drivers else next(filter(_has_a_double, self._seen.values()), None)
            if rebuilt is not None:  # the checks will tell whether anything trains it
                _follow(rebuilt, None)
            elif not any(each.has_seen_a_forward for each in drivers):
                following.say_unseen()

    def _look(self, module: torch.nn.Module, *_: Any) -> bool:
        if not installation.is_in_force:
            self.end()
            return False
        if id(module) in self._seen or not torch.is_grad_enabled() or following.is_inside_a_model():
            return False
        self._seen[id(module)] = module
        is_followed = not unwrap(module)[0] and self._follow_if_best(module)
        if hasattr(module, "_orig_mod") and this_thread.search is self:
            self.end()  # or the model is compiled once more when the search ends
        return is_followed

    def _follow_if_best(self, module: torch.nn.Module) -> bool:
        """Follows `module`, and returns True, if it holds more trained parameters than any module found so far."""
        if not (trainers := _trainers_of(module)):
            return False
        rivals = {each: _trainers_of(each.model) for each in self._found}
        rivals = {each: counts for each, counts in rivals.items() if counts.keys() & trainers.keys()}
        if sum(trainers.values()) <= max((sum(each.values()) for each in rivals.values()), default=0):
            return False
        own = set(map(id, module.parameters()))
        sharing = [
            each
            for each in following.followed()
            if each not in rivals
            # The stored ids rule out a resting model without a walk through its modules.
            and (not each.is_resting or each.driver.session.run.model.has_any_parameter(own))
            and _trains_part_of(module, each.model)
        ]
        if not all(_is_outgrown(each, module) for each in sharing):
            return False
        if _is_sharded(module):
            say_unguarded(
                type(module).__name__, "the guard cannot detect the training steps of a sharded model by itself"
            )
            self.end()
            return False
        _deactivate(lambda each: each in rivals or each in sharing)
        for each in rivals:
            self._found.discard(each)
        self._found.add(_follow(module, None))
        return True


def _is_outgrown(earlier: FollowedModel, module: torch.nn.Module) -> bool:
    """True if a later phase trains `module`, which holds all the parameters of the model that an earlier one did."""
    is_ours = earlier in _inferred and earlier.driver.wrapper is None and earlier.driver.is_on_this_thread
    is_another = all(module is not each for each in earlier.model.modules())
    return is_ours and is_another and set(map(id, earlier.model.parameters())) <= set(map(id, module.parameters()))


def _follow(model: torch.nn.Module, process_group: Any) -> FollowedModel:
    """Gives `model` a guard that the script has not asked for. With no `process_group` it involves no other rank."""
    boundary = Boundary(has_peers=process_group is not None and process_group.size() > 1)
    if installation.boundary:  # or the search would go on to guard the same model again
        boundary.when_off(installation.boundary.turn_off)
    connect = partial(Comm.of, process_group) if process_group else Comm.alone
    trainer = installation.trainer
    settings = Settings(enabled=True, on_bad_step="skip" if trainer.skips_in_a_row else "stop")
    session = Session(boundary, settings.updated(installation.settings), connect, installation.folder())
    setup = Setup(
        loop=Loop.INFERRED,
        dataset=following.last_dataset,
        test_dataset=trainer.test_dataset,
        skips_in_a_row=trainer.skips_in_a_row,
    )
    adapter = PlainAdapter(unwrap(model)[1], UsersHints(), trainer.terms) if trainer.terms else None
    driver = InferredDriver(session, model, adapter, setup)
    followed = FollowedModel(driver, model)
    _inferred.add(followed)
    _follow_loops()
    return followed


def _deactivate(is_replaced: Callable[[FollowedModel], bool] | None = None) -> None:
    """Ends the inferred guards, by default all. Another thread may be in a step, so its lone models are left alone."""
    if is_replaced is None and this_thread.search:
        this_thread.search.end()
    for each in _inferred:
        is_in_reach = each.driver.wrapper is not None or each.driver.is_on_this_thread
        if is_in_reach and each in _inferred and (is_replaced is None or is_replaced(each)):
            each.stop()
            _inferred.discard(each)
            each.driver.deactivate()


def _trains_part_of(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """True if `second` holds a parameter of `first` that is trained. A GAN freezes each of its models in turn."""
    shared = set(map(id, first.parameters())).intersection(map(id, second.parameters()))
    if not shared:
        return False
    held = {id(one) for each in _optimizers for group in each.param_groups for one in group["params"]}
    return any(id(each) in shared and (each.requires_grad or id(each) in held) for each in first.parameters())
