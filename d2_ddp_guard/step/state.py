"""What a step was given. It is kept until the step ends, so that a failed one can be run again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.randomness import RandomState
from d2_ddp_guard.step.ground_truth import GroundTruth

MOST_FORWARDS = 8


@dataclass
class Forward:
    """One call of the model. It holds the batch itself, and no copy of its tensors."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    random: RandomState
    autocast: torch.dtype | None = None
    first_image: int = 0
    """Where its images start among those of the step."""
    edits: tuple[list[torch.Tensor], list[int]] = ([], [])

    @classmethod
    def of(cls, arguments: tuple[Any, ...], keywords: dict[str, Any], device: str, first_image: int) -> "Forward":
        forward = cls((), {}, RandomState.now(), _autocast_type(device), first_image)
        forward.take(arguments, keywords)
        return forward

    def take(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        tensors: list[torch.Tensor] = []
        self.arguments, self.keywords = _own_containers(arguments, 3, tensors), _own_containers(keywords, 3, tensors)
        self.edits = tensors, torch_private.edits_of(tensors)

    def was_edited(self) -> bool:
        return torch_private.edits_of(self.edits[0]) != self.edits[1]


@dataclass
class Scene:
    iteration: int | None = None
    forwards: list[Forward] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    truths: list[GroundTruth] = field(default_factory=list)


@dataclass(frozen=True)
class Adapter:
    """What diagnosis and incidents need to know of the framework that runs the steps."""

    name: str = "loop"
    config: Any = None
    """A mapping. It is stored as plain JSON."""
    around_forward: Callable[[int], AbstractContextManager[Any]] = lambda iteration: nullcontext()
    """What the model needs around it when it is run outside the trainer."""
    explain: Callable[[BaseException], list[Finding]] = lambda error: []
    """The causes behind the exceptions that the framework's models raise."""
    replay_flags: tuple[str, ...] | None = None
    """What `d2-guard replay` needs to build the model. None if only the user can."""
    class_names: tuple[str, ...] = ()
    is_bgr: bool = False
    rate_key: str = "the learning rate"


def _own_containers(value: Any, levels: int, tensors: list[torch.Tensor]) -> Any:
    """Some models pop keys from their input. The tensors on the way are added to `tensors`."""
    if isinstance(value, torch.Tensor) and not value.is_inference():
        tensors.append(value)
    if levels and type(value) is dict:
        return {key: _own_containers(item, levels - 1, tensors) for key, item in value.items()}
    if levels and type(value) in (list, tuple):
        return type(value)([_own_containers(item, levels - 1, tensors) for item in value])
    return value


def _autocast_type(device: str) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        return torch.get_autocast_dtype(device) if is_on else None
    if device == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
