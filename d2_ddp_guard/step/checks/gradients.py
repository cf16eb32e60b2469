"""Computes the norm of a step's gradients: a single number that shows whether any of them is not finite."""

import math
from collections.abc import Sequence

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.finite import not_finite, values_of
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.model import GuardedModel
from d2_ddp_guard.step.state import Gradients, Loop, Reduction, StepState

# On a CPU, a dot product is several times as fast as a norm. Tensors below this size are concatenated first.
_FEWEST_ALONE = 1 << 14


class GradientCheck(Check):
    """Measures the gradient norm, and stores it in `step.gradients`.

    Each rank measures its own gradients just before DDP writes the averages back, because after the all-reduce every
    rank holds the NaN.
    """

    label = "gradients"

    def before_reduction(self, step: StepState) -> None:
        gradients = _gradients_in(step)
        step.reduction = Reduction(_norms_of(gradients, step.run.model), gradients)

    def after_reduction(self, step: StepState) -> None:
        reduction = step.reduction = step.reduction or Reduction()
        # The reducer writes into the existing gradients in place, and creates those that are missing.
        were_all = len(reduction.measured) >= step.run.model.trainable_count
        reduction.stamp = _stamp(reduction.measured if were_all else _gradients_in(step))
        reduction.measured = ()

    def probe(self, step: StepState) -> None:
        own, reduced = (step.reduction.own_norms, step.reduction.stamp) if step.reduction else ((), None)
        gradients, scaler = _gradients_in(step), step.run.setup.scaler
        step.reduction = step.gradients = None
        if not gradients:
            return
        # Measure again if they changed after the all-reduce: the user may edit them, and a comm hook may overflow.
        latest = [] if own and reduced == _stamp(gradients) else _norms_of(gradients, step.run.model)
        scale = [] if scaler is None else [scaler.scale(torch.ones((), device=(own or latest)[0].device))]
        is_scaled = bool(own) or scaler is None or not torch_private.has_unscaled(scaler)

        def judge(values: list[float]) -> list[Finding]:
            factor = values.pop() if scale else 1.0
            divisor = factor if is_scaled else 1.0
            split = sum(map(torch.Tensor.numel, own))
            own_norm, latest_norm = math.hypot(*values[:split]), math.hypot(*values[split:])
            # A norm also overflows on gradients that are only large.
            names = [] if math.isfinite(own_norm + latest_norm) else _not_finite_in(step)
            norm = (own_norm if own else latest_norm) / divisor if divisor else math.nan
            are_own = step.run.setup.loop is not Loop.OPAQUE_TRAINER if reduced is None else not math.isfinite(own_norm)
            step.gradients = Gradients(norm, names, are_own, factor)
            step.run.history.current.gradient_norm = norm
            return []

        step.probes.add([*own, *latest, *scale], judge)


def _norms_of(gradients: list[torch.Tensor], model: GuardedModel) -> list[torch.Tensor]:
    """Returns vectors of partial norms for `gradients`.

    For a uniform model it skips the grouping, which takes longer than launching the kernels.
    """
    if model.is_uniform and gradients:
        try:
            return [_norms_of_parts(gradients)]
        except RuntimeError:  # a sparse gradient, or the model has been moved
            model.is_uniform = False
    return norms_by_kind(gradients)


def norms_by_kind(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns a vector of partial norms for each device and dtype.

    The norm of all their values is that of `tensors`.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for values in map(values_of, tensors):
        groups.setdefault((values.device, values.dtype), []).append(values)
    return [_norms_of_parts(each) for each in groups.values()]


def _gradients_in(step: StepState) -> list[torch.Tensor]:
    return [gradient for parameter in step.run.model.parameters if (gradient := parameter.grad) is not None]


def _not_finite_in(step: StepState) -> list[str]:
    return not_finite((name, each.grad) for name, each in step.run.model.module.named_parameters())


def _stamp(gradients: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """Returns the ids and version counters of `gradients`, which change if one is replaced or edited in place."""
    return list(map(id, gradients)), torch_private.edits_of(gradients)


def _norms_of_parts(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Returns a vector of partial norms for tensors of one device and dtype.

    The host combines them into one norm, which is faster than launching another kernel.
    """
    if not tensors[0].is_cpu or tensors[0].element_size() < 4:
        return _fused_norms(tensors)
    vectors, small, large = list[torch.Tensor](), list[torch.Tensor](), list[torch.Tensor]()
    for each in tensors:
        (vectors if each.ndim == 1 else large if each.numel() >= _FEWEST_ALONE else small).append(each)
    flats = [each.reshape(-1) for each in large]
    flats += [join(group) for join, group in ((torch.cat, vectors), (torch_private.joined, small)) if group]  # type: ignore[operator]
    return torch.stack([each.dot(each) for each in flats]).sqrt()


def _fused_norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch_private.norms_of(tensors))
