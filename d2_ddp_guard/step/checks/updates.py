"""Checks that optimizer updates are effective, in the first steps and periodically after that.

Values needed from a device are fetched with the step's single read-back.
"""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Optimizer

from d2_ddp_guard.core import Finding
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.finite import values_of
from d2_ddp_guard.pytorch.live import live_optimizers
from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.checks.drift import checksums_of
from d2_ddp_guard.step.checks.gradients import norms_by_kind
from d2_ddp_guard.step.model import next_refresh
from d2_ddp_guard.step.rules import updates as rules
from d2_ddp_guard.step.state import StepState

IN_A_ROW = 3
STEPS_BETWEEN_LOOKS = 500
_MOST_UPDATES_IN_A_LOOK, _MOST_OPTIMIZERS, _MOST_VALUES_COPIED = 50, 4, 1 << 20


class OptimizedCheck(Check):
    """Warns of parameters that get gradients but are in no optimizer.

    Such a parameter may still be trained, by hand or through a master copy. So it is reported only if it also stays bit
    for bit the same while the optimizers make updates.
    """

    label = "what the optimizers hold"

    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._judged: set[str] = set()
        self._suspects: dict[str, Parameter] = {}
        self._before = torch.empty(0)
        self._updated_in: set[int] = set()
        self._has_looked = self._may_have_copies = False

    def on_new_optimizer(self, step: StepState) -> None:
        self.skip_until_step = 0

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        if self._suspects:
            own = set(map(id, step.run.model.parameters))
            self._may_have_copies |= any(id(each) not in own for each in with_gradients(optimizer))
            rates = (group.get("lr") for group in optimizer.param_groups)
            if not step.skipping and any(rate > 0 if isinstance(rate, (int, float)) else True for rate in rates):
                self._updated_in.add(step.number)

    def before_other_update(self, step: StepState, optimizer: Optimizer) -> None:
        """Handles an update by an optimizer that holds none of the model's parameters.

        If it has gradients, it trains another model or master copies of this one. If it has none, its parameters were
        replaced in the model, so it counts as this model's optimizer.
        """
        if any(True for _ in with_gradients(optimizer)):
            self._may_have_copies = True
        else:
            self.before_update(step, optimizer)

    def probe(self, step: StepState) -> None:
        if self._suspects and len(self._updated_in) >= 2:
            suspects, self._suspects = self._suspects, {}
            moved = (checksums_of(list(suspects.values())) != self._before).any()
            suspects = {name: each for name, each in suspects.items() if each.grad is not None}
            flags = [moved, *(values_of(each.grad).any() for each in suspects.values())]  # type: ignore[arg-type]
            step.probes.add([each.float() for each in flags], partial(self._judge, step, suspects))
        elif self._optimizers and not self._suspects:
            if not self._has_looked or step.refreshes:
                self._look(step)
            if not (self._suspects or step.refreshes):  # that step may have further backward passes
                self.skip_until_step = next_refresh(step.number)

    def _look(self, step: StepState) -> None:
        """Finds parameters that have a gradient but are in no known optimizer, and stores their checksums."""
        self._has_looked, module, held = True, step.run.model.module, held_by(list(self._optimizers))
        if all(each.grad is None or id(each) in held for each in step.run.model.parameters):
            return
        for name, each in module.named_parameters():
            is_left_out = each.requires_grad and each.grad is not None and id(each) not in held
            is_teacher = module.training and not module.get_submodule(name.rpartition(".")[0]).training
            if is_left_out and not is_teacher and name not in self._judged:
                self._suspects[name] = each
        if self._suspects:
            self._before, self._updated_in = checksums_of(list(self._suspects.values())), set()

    def _judge(self, step: StepState, suspects: dict[str, Parameter], flags: list[float]) -> list[Finding]:
        """Reports the suspects unless one has changed.

        `flags` says whether one has, then which have a nonzero gradient.
        """
        names = [name for name, has_gradient in zip(suspects, flags[1:], strict=True) if has_gradient]
        self._judged.update(names)
        if flags[0] or not names:
            return []
        # Some optimizer may not have stepped yet. A small update of a master copy rounds away in half precision.
        held = held_by(live_optimizers())
        names = [name for name in names if id(suspects[name]) not in held]
        if names := [name for name in names if suspects[name].element_size() >= 4 or not self._may_have_copies]:
            own = dict(step.run.model.module.named_parameters())
            others = held_by(list(self._optimizers))
            for each in own.values():
                others.pop(id(each), None)
            lost = [each.shape for each in others.values() if each.requires_grad and each.grad is None]
            step.run.deferred_findings.append(rules.not_optimized(names, list(own), lost))
        return []


class EmptyUpdateCheck(Check):
    """Warns if several updates in a row have no gradients, or only zeros, to apply.

    It pauses for `STEPS_BETWEEN_LOOKS` steps after the first update, by any optimizer, that has a gradient.
    """

    label = "what the updates apply"

    def __init__(self) -> None:
        self._rest_until(0)

    def _rest_until(self, number: float) -> None:
        """Clears what has been observed, and pauses the check until step `number`."""
        self.skip_until_step, self._had_backward = number, False
        self._steps: set[int] = set()
        self._norms: list[torch.Tensor] = []
        self._before: torch.Tensor | None = None

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        if step.skipping or not (step.forwards or step.gradients):
            return
        losses = step.run.history.current.losses
        has_overflowed = step.gradients and (step.gradients.not_finite or not math.isfinite(step.gradients.norm))
        if has_overflowed or (losses and not 0 < sum(map(abs, losses.values())) < math.inf):
            return  # a loop may well clear such gradients, or leave out backward
        self._steps.add(step.number)
        self._norms += norms_by_kind([each.grad for each in with_gradients(optimizer)])
        self._had_backward = bool(step.gradients.norm if step.gradients else any(step.reached.values()))

    def before_other_update(self, step: StepState, optimizer: Optimizer) -> None:
        if self._steps and any(True for _ in with_gradients(optimizer)):
            self._rest_until(step.number + STEPS_BETWEEN_LOOKS)

    def probe(self, step: StepState) -> None:
        if self._steps:
            norms, self._norms = self._norms, []
            # An optimizer may keep its gradients elsewhere, or need none. With zeros, weight decay still acts.
            is_last = len(self._steps) >= IN_A_ROW and not norms
            moved = [_checksums(step).ne(self._before).any().float()] if is_last and self._before is not None else []
            step.probes.add(norms + moved, partial(self._judge, step, bool(norms)))

    def _judge(self, step: StepState, are_zero: bool, signs_of_life: list[float]) -> list[Finding]:
        """Pauses the check if any gradient norm is nonzero or a weight has changed.

        Otherwise counts towards a warning.
        """
        if any(signs_of_life):
            self._rest_until(step.number + STEPS_BETWEEN_LOOKS)
        elif self._before is None:
            self._before = _checksums(step)
        elif len(self._steps) >= IN_A_ROW:
            finding = rules.updates_without_gradients(IN_A_ROW, are_zero=are_zero, had_backward=self._had_backward)
            step.run.deferred_findings.append(finding)
            self._rest_until(math.inf)
        return []


class Leftover:
    """Hooks one parameter, to see whether each later backward pass still finds its present gradient.

    It has to read the values, since `.grad.data.zero_()` leaves no other trace. The hooks are removed when this object
    is dropped.
    """

    def __init__(self, parameter: Parameter) -> None:
        self.parameter, self.before = parameter, values_of(parameter).clone()
        self.was_cleared = False
        self.was_kept: torch.Tensor | None = None
        self._found: torch.Tensor | None = None
        # Under `autograd.grad` only the first hook runs. The loop then overwrites the gradient, and need not clear it.
        hooks = {parameter.register_hook: self._before, parameter.register_post_accumulate_grad_hook: self._after}
        for register, method in hooks.items():
            hook = torch.utils.hooks.unserializable_hook(torch_private.never_compiled(shared.hook(method)))
            weakref.finalize(self, register(hook).remove)

    def _before(self, _: torch.Tensor) -> None:
        gradient = self.parameter.grad
        self.was_cleared = self.was_cleared or gradient is None or torch_private.is_capturing()
        self._found = None if gradient is None or self.was_cleared else values_of(gradient).any()

    def _after(self, _: torch.Tensor) -> None:
        if self._found is not None:
            self.was_kept = self._found if self.was_kept is None else self.was_kept & self._found


@dataclass
class _Look:
    """The state of `StaleGradientCheck` for one optimizer, in a period of watching that starts at step `begins`."""

    begins: float = 0
    updates: int = 0
    stale_updates: int = 0
    leftover: Leftover | None = None


class StaleGradientCheck(Check):
    """Warns if gradients are never cleared between updates.

    Between two updates of an optimizer, some backward pass must find its gradients None or zero, whatever cleared them.
    """

    label = "the clearing of gradients"

    def __init__(self) -> None:
        self._looks: weakref.WeakKeyDictionary[Optimizer, _Look] = weakref.WeakKeyDictionary()
        self._unread: dict[Optimizer, tuple[Parameter, list[torch.Tensor]]] = {}

    def on_new_optimizer(self, step: StepState) -> None:
        self.skip_until_step = 0

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        if optimizer not in self._looks and len(self._looks) < _MOST_OPTIMIZERS:
            self._looks[optimizer] = _Look()
        look = self._looks.get(optimizer)
        if look is None or step.number < look.begins:
            return
        look.updates, leftover = look.updates + 1, look.leftover
        if look.updates > _MOST_UPDATES_IN_A_LOOK or step.skipping or (leftover and leftover.was_cleared):
            self._looks[optimizer] = _Look(step.number + STEPS_BETWEEN_LOOKS)
        elif leftover is None or leftover.was_kept is not None:  # else there has been no backward since
            if leftover and leftover.was_kept is not None:
                # An optimizer may accumulate inside its `step`. Then the parameter has not moved.
                moved = (values_of(leftover.parameter) != leftover.before).any()
                self._unread[optimizer] = leftover.parameter, [leftover.was_kept.float(), moved.float()]
            parameter = to_watch(with_gradients(optimizer))
            look.leftover = None if parameter is None else Leftover(parameter)

    def probe(self, step: StepState) -> None:
        if self._looks and not self._unread:
            begins = [each.begins for each in self._looks.values()]
            self.skip_until_step = min(*begins, step.number + STEPS_BETWEEN_LOOKS)
        while self._unread:
            optimizer, (parameter, flags) = self._unread.popitem()
            step.probes.add(flags, partial(self._judge, step, optimizer, parameter))

    def _judge(self, step: StepState, optimizer: Optimizer, parameter: Parameter, flags: list[float]) -> list[Finding]:
        look, (was_kept, moved) = self._looks[optimizer], flags
        look.stale_updates += bool(was_kept and moved)
        if not was_kept:
            self._looks[optimizer] = _Look(step.number + STEPS_BETWEEN_LOOKS)
        elif look.stale_updates >= IN_A_ROW:
            self._looks[optimizer] = _Look(math.inf)
            names = (name for name, each in step.run.model.module.named_parameters() if each is parameter)
            step.run.deferred_findings.append(rules.gradients_never_cleared(next(names, "a parameter"), IN_A_ROW))
        return []


class ModeCheck(Check):
    """Warns if a model goes on training in eval() mode, after it has trained in train() mode.

    It runs in every step, since it reads only one attribute. A model that has never trained in train() mode is taken to
    be in eval() mode on purpose.
    """

    label = "the model's mode"

    def __init__(self) -> None:
        self._modes: set[bool] = set()
        """The values of `module.training` in the forward passes since the last update."""
        self._sensitive: Sequence[str] | None = None
        self._in_eval_mode: list[int | None] = []
        self._trained_in = 0

    def before_forward(self, step: StepState, call: Call) -> None:
        self._modes.add(step.run.model.module.training)
        self._trained_in = step.number if step.run.model.module.training else self._trained_in

    def before_update(self, step: StepState, optimizer: Optimizer) -> None:
        modes, self._modes, module = self._modes, set(), step.run.model.module
        if True in modes:
            self._in_eval_mode.clear()
            if self._sensitive is None:
                self._sensitive = [name for name, each in module.named_modules() if _depends_on_training(each)]
        elif modes and self._sensitive:
            self._in_eval_mode.append(step.iteration)
            if len(self._in_eval_mode) == IN_A_ROW:
                if not any(each.training for each in module.modules()):  # else the modes were chosen one by one
                    step.run.deferred_findings.append(rules.left_in_eval_mode(self._sensitive, self._in_eval_mode[0]))
                self._sensitive = ()

    def explain(self, step: StepState, error: BaseException, files: Sequence[str]) -> Findings:
        if step.run.model.module.training or self._trained_in == step.number or step.had_backward or step.losses:
            return None
        got_predictions = step.forwards and step.truths and isinstance(error, (AttributeError, TypeError))
        is_refused = isinstance(error, AssertionError) and "eval mode" in str(error)
        return [rules.crashed_in_eval_mode(error)] if got_predictions or is_refused else None


def _depends_on_training(module: torch.nn.Module) -> bool:
    """True if `module` is in training mode, and is a dropout or norm layer that would act differently in eval()."""
    drops = any(word in type(module).__name__ for word in ("Drop", "StochasticDepth"))
    drops = drops and bool(getattr(module, "p", None) or getattr(module, "drop_prob", None))
    return module.training and (drops or getattr(module, "track_running_stats", False) is True)


def with_gradients(optimizer: Optimizer) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)


def to_watch(candidates: Iterable[Any]) -> Parameter | None:
    """Returns the last of `candidates` that a `Leftover` can hook, and that is small enough to copy."""
    usable = [each for each in candidates if isinstance(each, Parameter) and each.requires_grad]
    return next((each for each in reversed(usable) if each.numel() <= _MOST_VALUES_COPIED), None)


def held_by(optimizers: list[Optimizer]) -> dict[int, torch.Tensor]:
    """Returns the parameters of all `optimizers`, by id."""
    return {id(each): each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]}


def _checksums(step: StepState) -> torch.Tensor:
    parameters = step.run.model.parameters
    return checksums_of([each for each in parameters if not (torch.nn.parameter.is_lazy(each) or each.is_meta)])
