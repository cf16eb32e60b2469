"""A forward pass changes buffers, such as BatchNorm's statistics, before anyone knows that its batch is bad."""

import math
from typing import Any

import torch

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.ddp import torch_private
from d2_ddp_guard.step.finite import is_finite
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.rules.losses import statistics_not_finite

_STATISTICS = ("running_mean", "running_var")
_Slot = tuple[str, dict[str, Any], str]


class BufferWatch:
    """Keeps a copy of the normalisation statistics for one step, or with `everything` of any buffer that may change."""

    def __init__(self, model: torch.nn.Module, *, everything: bool) -> None:
        self._model, self._everything = model, everything
        self._owners: list[tuple[torch.nn.Module, list[_Slot]]] = []
        self._saved: list[tuple[list[_Slot], list[torch.Tensor], torch.Tensor]] = []
        self.refresh()

    def refresh(self) -> None:
        self._owners = []
        for name, module in self._model.named_modules():
            table = torch_private.tensor_tables(module)[1]
            is_norm = getattr(module, "track_running_stats", False)
            if table and (is_norm or (self._everything and "Frozen" not in type(module).__name__)):
                self._owners.append((module, [(name, table, key) for key in table]))

    def forget(self) -> None:
        self._saved = []

    @torch.no_grad()
    def save(self) -> None:
        groups: dict[Any, tuple[list[_Slot], list[torch.Tensor]]] = {}
        for module, slots in self._owners:
            for slot in slots if module.training else ():
                tensor = slot[1].get(slot[2])
                if type(tensor) is torch.Tensor and not tensor.is_sparse:
                    places, tensors = groups.setdefault((tensor.device, tensor.dtype, slot[2] in _STATISTICS), ([], []))
                    places.append(slot)
                    tensors.append(tensor)
        self._saved = [(slots, tensors, torch_private.flatten(tensors)) for slots, tensors in groups.values()]

    @torch.no_grad()
    def probe(self, probes: Probes) -> None:
        """A huge activation overflows the variance, and still gives a finite loss."""
        groups = [slots for slots, _, _ in self._saved if slots[0][2] in _STATISTICS]
        sums = [torch_private.flatten([table[key] for _, table, key in slots]).float().sum() for slots in groups]
        probes.add(sums, lambda values: [] if all(map(math.isfinite, values)) else self._spoilt())

    @torch.no_grad()
    def restore(self) -> None:
        for (_, table, key), tensor, before in self._each_saved():
            if tensor.shape == before.shape and not torch.equal(tensor, before):
                tensor.data.copy_(before)  # not through autograd's version count: backward may still come
            table[key] = tensor

    def _each_saved(self) -> list[tuple[_Slot, torch.Tensor, torch.Tensor]]:
        return [
            (slot, tensor, part.view_as(tensor))
            for slots, tensors, flat in self._saved
            if sum(sizes := [each.numel() for each in tensors]) == len(flat)  # an observer resizes its buffers
            for slot, tensor, part in zip(slots, tensors, flat.split(sizes), strict=True)
        ]

    def _spoilt(self) -> list[Finding]:
        modules = [
            name
            for (name, table, key), _, before in self._each_saved()
            if key in _STATISTICS and is_finite(before) and not is_finite(table[key])
        ]
        return [statistics_not_finite(list(dict.fromkeys(modules)))] if modules else []
