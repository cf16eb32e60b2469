"""Runs the step of an incident again, in one process on the CPU, under the same guard that stopped it."""

import math
import pdb
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from d2_ddp_guard import frameworks
from d2_ddp_guard.core import (
    Finding,
    GuardError,
    Settings,
    Tag,
    UsageError,
    all_rules,
    command,
    errors_in,
    hint_if_missing,
    listed,
    tags_of,
)
from d2_ddp_guard.diagnosis import parts
from d2_ddp_guard.diagnosis.incident.reading import read_batch, restore_model
from d2_ddp_guard.diagnosis.rerun import losses_in
from d2_ddp_guard.diagnosis.tracing import Tracer, is_users
from d2_ddp_guard.distributed.rules.failures import RANK_FAILED
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.pytorch.finite import is_finite
from d2_ddp_guard.pytorch.walk import tensors_in
from d2_ddp_guard.runtime import patches, registry
from d2_ddp_guard.runtime.boundary import Boundary
from d2_ddp_guard.step.calls import Forward
from d2_ddp_guard.step.rules.losses import predictions_not_finite
from d2_ddp_guard.step.rules.memory import OUT_OF_MEMORY
from d2_ddp_guard.step.state import Loop, Setup
from d2_ddp_guard.stored.incidents import Incident

_EXCEPTIONS = (RANK_FAILED.id, OUT_OF_MEMORY.id)


@dataclass(frozen=True)
class ModelSource:
    """The user's word on where the model comes from. An incident never names code to run."""

    build: Callable[[], torch.nn.Module] | None = None
    config_file: str | None = None
    overrides: Sequence[str] = ()
    modules: Sequence[Mapping[str, Any]] = ()


@dataclass
class Replay:
    incident: Incident
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    """Empty if the step passes."""
    losses: dict[str, float] = field(default_factory=dict)
    debug: Callable[[], None] = lambda: None
    could_not_run: bool = False
    """It raised something that the run did not, as a model that needs a GPU does."""


class _ReplaySession(Session):
    """A session that has the past of the run, no time limit and no summary."""

    def __init__(self, incident: Incident) -> None:
        # The user's own checks are never loaded, since an incident must not name code to run. Their rules go too.
        kept: dict[str, Any] = {
            key: [rule for rule in incident.settings.get(key, ()) if rule in all_rules()]
            for key in ("ignore", "warn", "stop")
        }
        on_bad_sample = "drop" if Tag.NOT_FINITE in tags_of(incident.causes()[0].rule) else "stop"
        settings = Settings(enabled=True, on_bad_sample=on_bad_sample, report_after=0, abort_after=0, **kept)
        super().__init__(Boundary(), settings, Comm.alone, on_end=installation.take_charge(is_trainer=True))
        self._job.on_end, self._order.diagnoser.seconds = lambda how: None, math.inf
        self.run.history.steps.extend(each for each in incident.history if each.iteration != incident.iteration)
        self.run.history.first_loss, self.run.history.first_weight_norm = (
            incident.first_loss,
            incident.first_weight_norm,
        )

    def run_step(self, model: torch.nn.Module, forwards: list[Forward], iteration: int | None) -> dict[str, float]:
        losses: dict[str, torch.Tensor] = {}
        self.begin_step(iteration)
        for forward in forwards:
            given, context = parts.fresh(forward, None), self.run.adapter.forward_context(iteration or 0)
            forward.random.restore()
            with context, torch.autocast("cpu", forward.autocast, bool(forward.autocast)):
                output = model(*given.arguments, **given.keywords)
            if terms := losses_in(output):
                torch.stack(list(terms.values())).sum().backward()
                losses |= {name: losses.get(name, 0) + term.detach() for name, term in terms.items()}
            elif not all(map(is_finite, tensors_in(output))):
                self.step.probes.add_finding(predictions_not_finite("the model's output"))
        self.after_backward(losses, loop_raises=True)
        self._order.before_update(torch.optim.SGD([{"params": list(model.parameters())}], lr=0.0))
        return {name: float(loss) for name, loss in losses.items()}

    def debug(self, incident: Incident, forwards: list[Forward]) -> None:
        """At the line where the NaN arises, or else where the step raises, or else beside the model and its input."""
        rerunner, found = replace(self._order.diagnoser.rerunner(), keeps_frames=True), self._order.diagnoser.found
        forward = forwards[found.forward]
        tracer = Tracer(rerunner.model, found.origin.moment) if found.origin else None
        with _as_its_rank(incident):
            error = rerunner.run(forward, tracer).error
            trace = _down_to_users_code(error.__traceback__ if error else None)
            pdb.post_mortem(trace or _look_around(rerunner.model, forward.arguments, forward.keywords))


def replay(folder: Path, incident: Incident, source: ModelSource) -> Replay:
    """Raises UsageError if the step cannot be run."""
    if incident.step is None:
        why = listed(incident.left_out) if incident.left_out else "its cause is not in one rank's forward or backward"
        raise UsageError(f"{folder} holds no step to run again: {why}")
    with hint_if_missing("this incident"):
        known = frameworks.FRAMEWORKS.get(incident.step.adapter.partition(" ")[0])
        framework = frameworks.load(known.replay) if known and known.replay else None
    cfg, model = _build(folder, incident, source, framework)
    result = Replay(incident, restore_model(model, folder, incident.step))
    forwards, notes = read_batch(folder, incident.step, source.modules)
    result.notes += notes
    session = _ReplaySession(incident)
    session.attach(model, framework and framework.adapter_for(model, cfg))
    session.start(Setup(loop=Loop.TRAINER))
    with _as_its_rank(incident):
        try:
            result.losses = session.run_step(model, forwards, incident.iteration)
            session.close()
        except Exception as error:
            # A CPU and a GPU raise different types for one fault. An incident may not say which it was.
            is_alike = incident.raised in (None, type(error).__name__) or "cuda" in incident.versions
            is_the_runs = isinstance(error, GuardError) or (incident.causes()[0].rule in _EXCEPTIONS and is_alike)
            result.could_not_run = session.fail(error) is error and not is_the_runs
    result.findings = [replace(each, rank=incident.rank) for each in errors_in(session.findings)]
    result.debug = partial(session.debug, incident, forwards)
    return result


def _build(folder: Path, incident: Incident, source: ModelSource, framework: Any) -> tuple[Any, torch.nn.Module]:
    assert incident.step
    if source.build:
        return None, source.build().cpu()
    if framework is None:
        example = command("replay", folder, "--build", "train.py:build_model")
        raise UsageError(f"name a function that returns your {incident.step.model_class}, as in: {example}")
    try:
        return framework.build(incident, source.config_file, source.overrides, source.modules)  # type: ignore[no-any-return]
    except UsageError as refusal:
        if source.modules or not incident.step.code:
            raise
        raise UsageError(f"{refusal}\nits classes came from {listed(incident.step.code)}: pass --import") from None


@contextmanager
def _as_its_rank(incident: Incident) -> Iterator[None]:
    """A group of one, for a model that calls collectives or asks for its rank."""
    with ExitStack() as undo:
        if incident.ranks > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
            undo.enter_context(registry.replacing(patches.RANK_ALONE, dist, get_rank=lambda group=None: incident.rank))
        yield


def _look_around(model: object, arguments: object, keywords: object) -> TracebackType | None:
    try:
        raise RuntimeError("the step is model(*arguments, **keywords)")
    except RuntimeError as here:
        return here.__traceback__


def _down_to_users_code(trace: TracebackType | None) -> TracebackType | None:
    last, link = None, trace
    while link:
        last = link if is_users(link.tb_frame) and "contextlib" not in link.tb_frame.f_code.co_filename else last
        link = link.tb_next
    if last:
        last.tb_next = None
    return trace if last else None
