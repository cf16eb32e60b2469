"""The norm of a step's gradients: one number that shows whether any is not finite."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.finite import is_finite, values_of
from d2_ddp_guard.step.probes import Judge, Probes

# On a CPU, a dot product reads memory several times as fast as a norm does. Small tensors are joined first.
_FEWEST_ALONE = 1 << 14


@dataclass(frozen=True)
class Gradients:
    norm: float
    not_finite: list[str]
    """Parameter names."""
    are_own: bool
    """False once the ranks have averaged them: then a NaN may have come from any rank."""


class GradientWatch:
    """After the all-reduce every rank holds the NaN, so each measures its own gradients just before."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._parameters: list[torch.nn.Parameter] = []
        self._own: list[torch.Tensor] | None = None
        self._reduced: tuple[list[int], list[int]] | None = None
        self.refresh()

    def refresh(self) -> None:
        self._parameters = list(self._model.parameters())
        kinds = {(type(each), each.device, each.dtype) for each in self._parameters}
        is_plain = all(kind is torch.nn.Parameter and dtype.is_floating_point for kind, _, dtype in kinds)
        self._are_alike = len(kinds) == 1 and is_plain

    def measure_own(self) -> None:
        self._own = self._norms(self._gradients())

    def note_reduced(self) -> None:
        self._reduced = _stamp(self._gradients())

    def probe(self, probes: Probes, scaler: Any, receive: Callable[[Gradients], None]) -> None:
        """`receive` is called when `probes` are read, unless there is no gradient."""
        own, reduced, gradients = self._own, self._reduced, self._gradients()
        self._own = self._reduced = None
        if not gradients:
            return
        # The user may have changed them since, and a comm hook may overflow on the way.
        latest = [] if own and reduced == _stamp(gradients) else self._norms(gradients)
        own = own or []
        scale = [] if scaler is None else [scaler.scale(torch.ones((), device=(own or latest)[0].device))]

        def judge(values: list[float]) -> list[Any]:
            divisor = values.pop() if scale else 1.0
            own_norm, latest_norm = math.hypot(*values[: len(own)]), math.hypot(*values[len(own) :])
            names = [] if math.isfinite(own_norm + latest_norm) else self._not_finite()
            norm = (own_norm if own else latest_norm) / divisor if divisor else math.nan
            receive(Gradients(norm, names, are_own=reduced is None or not math.isfinite(own_norm)))
            return []

        probes.add([*own, *latest, *scale], judge)

    def probe_weights(self, probes: Probes, judge: Judge) -> None:
        """Their norms, against which a diagnosis can tell how far they have run."""
        real = (each for each in self._parameters if not torch.nn.parameter.is_lazy(each) and not each.is_meta)
        probes.add(self._norms([each.detach() for each in real if each.is_floating_point()]), judge)

    def discard(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _gradients(self) -> list[torch.Tensor]:
        return [gradient for parameter in self._parameters if (gradient := parameter.grad) is not None]

    def _norms(self, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
        """One for each device and type. Sorting the tensors takes longer than the kernels' launch."""
        if self._are_alike and gradients:
            try:
                return [_norm(gradients)]
            except RuntimeError:  # a sparse one, or the model has been moved
                self._are_alike = False
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for values in map(values_of, gradients):
            groups.setdefault((values.device, values.dtype), []).append(values)
        return [_norm(each) for each in groups.values()]

    def _not_finite(self) -> list[str]:
        """A norm also overflows on gradients that are only large."""
        named = self._model.named_parameters()
        return [name for name, each in named if each.grad is not None and not is_finite(each.grad)]


def _stamp(gradients: list[torch.Tensor]) -> tuple[list[int], list[int]]:
    return list(map(id, gradients)), torch_private.edits_of(gradients)


@torch.no_grad()
def _norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return _cpu_norm(tensors) if tensors[0].is_cpu and tensors[0].element_size() >= 4 else _fused_norm(tensors)


def _fused_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.linalg.vector_norm(torch.stack(torch_private.norms_of(tensors)).float())  # type: ignore[no-any-return]


def _cpu_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    small = [each for each in tensors if each.numel() < _FEWEST_ALONE]
    flats = [each.reshape(-1) for each in tensors if each.numel() >= _FEWEST_ALONE]
    flats += [torch_private.flatten(small)] if small else []
    return torch.stack([each.dot(each) for each in flats]).float().sum().sqrt()
