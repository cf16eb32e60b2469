"""What checks see of a run and of its current step."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from d2_ddp_guard.core import Finding, Settings
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.pytorch.walk import tensors_in
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Forward
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.model import GuardedModel
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.range_test import RateRamp
from d2_ddp_guard.stored.runs import Counts, Step

_MOST_STEPS = 500


@dataclass
class History:
    """This rank's recent steps, in bounded memory."""

    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=_MOST_STEPS))
    first_iteration: int | None = None
    first_loss: float | None = None
    first_weight_norm: float | None = None

    @property
    def current(self) -> Step:
        return self.steps[-1]

    def begin(self, iteration: int) -> None:
        self.first_iteration = self.first_iteration if self.steps else iteration
        self.steps.append(Step(iteration))

    def forget_earlier_steps(self) -> None:
        while len(self.steps) > 1:
            self.steps.popleft()

    def add_first_weights(self, norms: list[float]) -> list[Finding]:
        self.first_weight_norm = self.first_weight_norm or math.hypot(*norms)
        return []


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a driver knows of its loop. The defaults are those of a plain one."""

    scaler: Any = None
    is_trainer: bool = False
    """All ranks take the same steps, and a step does nothing but train."""
    names_its_losses: bool = False
    """A step is one forward and one backward, after which the driver gives the losses. No hook need follow them."""
    is_inferred: bool = False
    """The driver makes the model's calls itself, and knows nothing of what the script does between them."""
    averages_unseen: bool = False
    """The ranks average their gradients where the guard cannot get in between."""
    dataset: Callable[[], Any] = lambda: None
    """That of the loader which feeds the loop, for a loop with no pre-flight."""
    last_iteration: int | None = None
    shuffle: tuple[int, int] | None = None
    """Of a trainer's own sampler that deals one shuffle out to the ranks: its seed, and a checksum of the dataset."""
    files_being_read: Callable[[], Sequence[str]] = tuple
    slow_code: Callable[[], Mapping[CodeType, bool]] = dict
    """Whether a function may take any time, as one that scores predictions does. The innermost decides."""

    def __post_init__(self) -> None:
        if hasattr(self.scaler, "is_enabled") and not self.scaler.is_enabled():
            object.__setattr__(self, "scaler", None)


@dataclass
class RunState:
    settings: Settings
    comm: Comm
    """The ranks that vote. Where the script gives them no place to meet, that is this one alone."""
    model: GuardedModel
    adapter: Adapter = field(default_factory=Adapter)
    setup: Setup = field(default_factory=Setup)
    history: History = field(default_factory=History)
    ramp: RateRamp = field(default_factory=RateRamp)
    counts: Counts = field(default_factory=Counts)
    lost_files: list[str] = field(default_factory=list)
    misfit: Finding | None = None
    """Pixels that do not fit the model: if the run diverges, the likelier cause."""
    deferred_findings: list[Finding] = field(default_factory=list)
    """What a check has found about the script, and so most likely on every rank. The next vote tells it once."""
    device_is_lost: bool = False
    """A kernel has failed: only what is on the host can still be read."""
    rounds: int = 0
    """Steps that had a vote. Unlike the count of steps, it is the same on every rank."""

    @property
    def in_range_test(self) -> bool:
        return self.ramp.is_range_test(self.rounds)


@dataclass(frozen=True)
class Gradients:
    norm: float
    not_finite: list[str]
    """Parameter names."""
    are_own: bool
    """False once the ranks have averaged them: then a NaN may have come from any rank."""
    scale: float = 1.0
    """The GradScaler's."""


@dataclass(eq=False)
class StepState:
    """All that one step holds. It is kept until the step ends, so that a failed one can be run again."""

    run: RunState
    number: int = 0
    """From 1, on this rank. It is 0 between steps."""
    iteration: int | None = None
    undo: ExitStack = field(default_factory=ExitStack)
    """Hooks live for one step, so a model that is copied or pickled between steps carries none."""
    probes: Probes = field(default_factory=Probes)

    forwards: list[Forward] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    truths: list[GroundTruth] = field(default_factory=list)
    pixels: int = 0

    losses: dict[str, Any] = field(default_factory=dict)
    """Those that have not been judged yet."""
    loss_nodes: list[Any] = field(default_factory=list)
    """In the first step alone: where the graphs of those losses end."""
    reached: dict[str, bool] = field(default_factory=dict)
    """For each loss that the model returned, whether a backward pass came through it."""
    logged_losses: Collection[Any] = ()
    missing_losses: Sequence[str] = ()
    """After the vote: the names that other ranks log in this step, and this one lacks."""
    gradients: Gradients | None = None
    seconds: tuple[float, float] = (0.0, 0.0)
    """For data and for compute, without the wait for other ranks."""

    raises_on_bad_loss: bool = False
    """The loop is about to crash if one of these losses is not finite."""
    saw_forward: bool = False
    had_backward: bool = False
    """Since the step was last judged."""
    was_reduced: bool = False
    """Since the last vote: the ranks have met in backward."""
    is_judged: bool = False
    voted: bool = False
    is_local: bool = False
    """Its update follows no all-reduce, so this rank decides on it alone."""
    updated: bool = False
    skipping: bool = False

    def note_graph(self, losses: Any) -> None:
        if self.number == 1:
            self.loss_nodes += [each.grad_fn for each in tensors_in(losses) if each.grad_fn]

    def locate(self, findings: Sequence[Finding]) -> list[Finding]:
        """`findings` with this rank, this iteration and, if they have no examples, this step's images."""
        if not findings:
            return []
        rank, iteration = self.run.comm.rank, self.iteration
        return [
            replace(each, rank=rank, iteration=iteration, examples=each.examples or self.images) for each in findings
        ]
