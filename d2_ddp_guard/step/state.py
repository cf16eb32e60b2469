"""Holds what checks see of a run and of its current step."""

import math
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any, Protocol

import torch

from d2_ddp_guard.core import Finding, Settings
from d2_ddp_guard.crashes.batches import Batch, Image, Passed
from d2_ddp_guard.data import Mask
from d2_ddp_guard.data.feed.tally import Tally
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.pytorch.walk import tensors_in
from d2_ddp_guard.runtime.boundary import Boundary
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call, Forward
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.model import GuardedModel
from d2_ddp_guard.step.passed import PassedBatches
from d2_ddp_guard.step.probes import Probes
from d2_ddp_guard.step.range_test import RateRamp
from d2_ddp_guard.step.rules.waiting import MapperCall
from d2_ddp_guard.step.stored_labels import StoredRecord
from d2_ddp_guard.stored.runs import Counts, Recovery, Step

_MOST_STEPS = 500
MOST_FORWARDS = 8


@dataclass
class History:
    """This rank's recent steps, in bounded memory."""

    steps: deque[Step] = field(default_factory=lambda: deque(maxlen=_MOST_STEPS))
    current: Step = field(default_factory=lambda: Step(0))
    """The latest of `steps`. Before the first, it is a record that nobody keeps."""
    first_iteration: int | None = None
    first_loss: float | None = None
    first_weight_norm: float | None = None
    adapted_weights: int = 0
    """The number of weights in the first optimizer, if it adapts the step of each one as Adam does."""

    def begin(self, iteration: int) -> None:
        self.first_iteration = self.first_iteration if self.steps else iteration
        self.current = Step(iteration)
        self.steps.append(self.current)

    def cancel(self) -> None:
        """Takes back the latest step."""
        self.steps.pop()
        self.current = self.steps[-1] if self.steps else Step(0)

    def forget_earlier_steps(self) -> None:
        while len(self.steps) > 1:
            self.steps.popleft()

    def add_first_weights(self, norms: list[float]) -> list[Finding]:
        self.first_weight_norm = self.first_weight_norm or math.hypot(*norms)
        return []


class Loop(Enum):
    """The kinds of training loop. Each is a policy on what the guard may assume, and on where the ranks vote."""

    PLAIN = auto()
    """The user's own loop with a `Guard`. Its body may do anything, and ranks may take different steps."""
    INFERRED = auto()
    """A loop whose steps are inferred. The script may do anything between the calls that the driver sees."""
    TRAINER = auto()
    """A trainer. All ranks take the same steps and vote in each, and a step does nothing but train."""
    STOCK_TRAINER = auto()
    """A trainer whose step is one forward and one backward, after which the driver gives the losses."""
    OPAQUE_TRAINER = auto()
    """A trainer whose steps are inferred, and whose ranks average gradients where the guard cannot get in between."""

    @cached_property
    def is_trainer(self) -> bool:
        return self in (Loop.TRAINER, Loop.STOCK_TRAINER, Loop.OPAQUE_TRAINER)

    @cached_property
    def is_inferred(self) -> bool:
        return self in (Loop.INFERRED, Loop.OPAQUE_TRAINER)


class MapperTimer(Protocol):
    """Times the calls of a loader's mapper between `start` and `stop`, also in its workers."""

    def start(self) -> None: ...

    def stop(self) -> Sequence[MapperCall]: ...


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a driver knows of its loop. The defaults are those of a plain one."""

    loop: Loop = Loop.PLAIN
    scaler: Any = None
    dataset: Callable[[], Any] = lambda: None
    """Returns the dataset that feeds the loop, for a loop with no pre-flight."""
    test_dataset: Callable[[], Any] = lambda: None
    """Returns the dataset on which such a loop is scored."""
    last_iteration: int | None = None
    skips_in_a_row: Callable[[], int] | None = None
    """Is given by a trainer that recovers from NaN by itself, and returns how many steps in a row it may need for that.

    Such a run must not end sooner under the guard, so no other budget limits its skips. The first ones are diagnosed.
    """
    shuffle: tuple[int, int] | None = None
    """The seed and a checksum of the dataset, if the trainer's own sampler deals one shuffle out to the ranks."""
    files_being_read: Callable[[], Sequence[str]] = tuple
    mapper_timer: MapperTimer | None = None
    loader_workers: int | None = None
    workers_key: str | None = None
    """The setting for the loader's workers, if it is not the one in the adapter's vocabulary."""
    saved_before: Callable[[int], str | None] = lambda _: None
    """Returns the path of this run's last checkpoint from before an iteration."""
    saved_modules: Callable[[], Sequence[torch.nn.Module]] = tuple
    """Returns the modules that the trainer's checkpoints hold beside the model."""
    save_last_good: Callable[[Path, Mapping[str, Any], int | None], bool] | None = None
    """Writes a state dict to a file as a checkpoint that the trainer can load.

    Given the iteration to go on with, it adds the trainer's present state. It returns whether a run can resume from it.
    """
    slow_code: Callable[[], Mapping[CodeType, bool]] = dict
    """Maps a function's code to whether it may take any time, as scoring does. The innermost on the stack decides."""

    def __post_init__(self) -> None:
        if hasattr(self.scaler, "is_enabled") and not self.scaler.is_enabled():
            object.__setattr__(self, "scaler", None)


@dataclass
class RunState:
    """All that outlasts a step."""

    settings: Settings
    comm: Comm
    """The ranks that vote. Where the script gives them no place to meet, that is this one alone."""
    model: GuardedModel
    boundary: Boundary
    """The session's boundary, for the hooks that a step puts on the model."""
    adapter: Adapter = field(default_factory=Adapter)
    setup: Setup = field(default_factory=Setup)
    history: History = field(default_factory=History)
    passed: PassedBatches = field(default_factory=PassedBatches)
    ramp: RateRamp = field(default_factory=RateRamp)
    counts: Counts = field(default_factory=Counts)
    lost_files: list[str] = field(default_factory=list)
    feed: Tally = field(default_factory=Tally)
    stored_records: Sequence[StoredRecord] = ()
    """A few of the dataset's own records, on the first rank."""
    recoveries: list[Recovery] = field(default_factory=list)
    forward_communicates: bool | None = None
    """True if the model's forward has begun a collective, as SyncBN does. It is known only under `recover`."""
    misfit: Finding | None = None
    """A finding that the pixels do not fit the model. If the run diverges, that is the likelier cause."""
    deferred_findings: list[Finding] = field(default_factory=list)
    """Findings about the script, which every rank is likely to have. The next vote reports each once."""
    device_is_lost: bool = False
    """True once a kernel has failed. Only what is on the host can then be read."""
    rounds: int = 0
    """The count of steps that had a vote. Unlike the count of steps, it is the same on every rank."""

    @cached_property
    def recovers(self) -> bool:
        return self.settings.recovers

    @property
    def in_range_test(self) -> bool:
        return self.ramp.is_range_test(self.rounds)


@dataclass(frozen=True)
class Gradients:
    """What the read-back has shown of a step's gradients."""

    norm: float
    not_finite: list[str]
    """The names of the parameters whose gradients are not finite."""
    are_own: bool
    """False once the ranks have averaged them: then a NaN may have come from any rank."""
    scale: float = 1.0
    """The loss scale of the `GradScaler`."""


@dataclass
class Reduction:
    """What was measured of this rank's gradients around DDP's all-reduce, until the read-back."""

    own_norms: Sequence[torch.Tensor] = ()
    """Partial norms from before the averages were written back."""
    measured: Sequence[torch.Tensor] = ()
    """The gradients that those norms are of, until the reducer is done."""
    stamp: tuple[list[int], list[int]] | None = None
    """The ids and version counters of the averaged gradients."""


@dataclass(eq=False)
class StepState:
    """All that one step holds. It is kept until the step ends, so that a failed one can be run again."""

    run: RunState
    number: int = 0
    """The step's number on this rank, from 1. It is 0 between steps."""
    iteration: int | None = None
    refreshes: bool = False
    """True in the steps that list the model's parameters and modules again."""
    undo: ExitStack = field(default_factory=ExitStack)
    """Removes the step's hooks, so that a model which is copied or pickled between steps carries none."""
    probes: Probes = field(default_factory=Probes)

    forwards: list[Forward] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)
    truths: list[GroundTruth] = field(default_factory=list)
    pixels: int = 0
    unsafe: tuple[Finding, Mapping[int, Mask]] | None = None
    """A warning of objects that the model's own code may yet handle, and the other rows of their images."""
    label_past_the_count: Finding | None = None
    """A label that the model probably has no class for. It is the cause if an index is then out of range."""

    losses: dict[str, Any] = field(default_factory=dict)
    """The losses that have not been judged yet, by name."""
    loss_nodes: list[Any] = field(default_factory=list)
    """The last autograd nodes of those losses, in the first step alone."""
    reached: dict[str, bool] = field(default_factory=dict)
    """Maps each loss that the model returned to whether a backward pass came through it."""
    logged_losses: Collection[Any] = ()
    missing_losses: Sequence[str] = ()
    """The names that other ranks log in this step and this one lacks. The vote sets them."""
    reduction: Reduction | None = None
    gradients: Gradients | None = None
    seconds: tuple[float, float] = (0.0, 0.0)
    """The seconds for data and for compute, without the wait for other ranks."""

    fault: Finding | None = None
    """Why the loop was handed harmless values in place of the model's own. The update must then not be made."""
    criterion: tuple[torch.nn.Module, Call] | None = None
    """A criterion outside the model, with its arguments. It is kept only while the loss is high, under `recover`."""
    is_widened: bool = False
    """True if the guard has run a forward pass of this step in bfloat16 or float32."""
    is_rerunning: bool = False
    """True while the guard itself runs the model, in a step that goes on afterwards."""
    raises_on_bad_loss: bool = False
    """True if the loop is about to crash if one of these losses is not finite."""
    saw_forward: bool = False
    had_backward: bool = False
    """True if a backward pass has run since the step was last judged."""
    was_reduced: bool = False
    """True if the ranks have all-reduced gradients since the last vote."""
    is_judged: bool = False
    voted: bool = False
    is_local: bool = False
    """True if its update follows no all-reduce, so that this rank decides on it alone."""
    updated: bool = False
    skipping: bool = False

    @property
    def model(self) -> torch.nn.Module:
        """The model, without its DDP wrapper and without `torch.compile`'s."""
        return self.run.model.module

    @property
    def has_all_forwards(self) -> bool:
        """True if the last of `forwards` is sure to be the step's latest forward pass."""
        return 0 < len(self.forwards) < MOST_FORWARDS

    def batch(self) -> Batch:
        """Returns the sizes, dtypes and labels of this step's batch."""
        tensors = (
            [(each.shape, each.dtype) for each in self.forwards[0].edits[0] if not each.is_nested]
            if self.forwards
            else []
        )
        labels = [each.labels for each in self.truths if each.labels is not None]
        return Batch(tensors, list(map(_measured, self.truths)), labels, self.run.model.module.training)

    def passed_before(self) -> Passed:
        """Returns the summary of the batches that have passed, for an exception in or after this step."""
        return self.run.passed.summary(without=None if self.is_judged else self.number)

    def note_graph(self, losses: Any) -> None:
        """Keeps the last nodes of the losses' graph. Only the first step needs them."""
        self.loss_nodes += [each.grad_fn for each in tensors_in(losses) if each.grad_fn]

    def locate(self, findings: Sequence[Finding]) -> list[Finding]:
        """Returns `findings` with this rank, this iteration and, if they have no examples, this step's images."""
        if not findings:
            return []
        rank, iteration = self.run.comm.rank, self.iteration
        return [
            replace(
                each, rank=rank, iteration=iteration, examples=list(map(self.with_file, each.examples or self.images))
            )
            for each in findings
        ]

    def with_file(self, example: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the dataset's file to an example that has only an id. A loader's ids need not be the dataset's."""
        file = None if example.get("file_name") else self.run.adapter.file_of(example.get("image_id"))
        mixed = {"mixed by": "a mosaic or mixup"} if self.run.adapter.mixes_images() else {}
        return {**example, "listed as": file, **mixed} if file else example


def _measured(truth: GroundTruth) -> Image:
    shape = getattr(truth.image, "shape", ())
    height, width = shape[-2:] if len(shape) > 1 else (0, 0) if truth.image_size is None else truth.image_size
    return Image(int(height), int(width), len(truth.boxes))
