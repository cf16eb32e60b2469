"""Runs the step of an incident again, in one process on the CPU, under the same guard that stopped it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from d2_ddp_guard.core.dependencies import hint_if_missing
from d2_ddp_guard.core.error import UsageError
from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.words import command, listed
from d2_ddp_guard.ddp.graph import tensors_in
from d2_ddp_guard.diagnosis import parts
from d2_ddp_guard.diagnosis.debugging import debug
from d2_ddp_guard.diagnosis.incident.reading import read_batch, restore_model
from d2_ddp_guard.diagnosis.rerun import losses_in
from d2_ddp_guard.dist.rules.failures import RANK_FAILED
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.pytorch.finite import is_finite
from d2_ddp_guard.step.rules.losses import is_about_non_finite_values, predictions_not_finite
from d2_ddp_guard.step.rules.wording import IN_KEYWORDS
from d2_ddp_guard.step.state import Forward
from d2_ddp_guard.stored.incidents import Incident


@dataclass(frozen=True)
class Source:
    """The user's word on where the model comes from. An incident never names code to run."""

    build: Callable[[], torch.nn.Module] | None = None
    config_file: str | None = None
    overrides: Sequence[str] = ()
    modules: Sequence[Mapping[str, Any]] = ()


@dataclass
class Replay:
    incident: Incident
    remarks: list[str]
    findings: list[Finding] = field(default_factory=list)
    """Empty if the step passes."""
    losses: dict[str, float] = field(default_factory=dict)
    debug: Callable[[], None] = lambda: None

    @property
    def could_not_run(self) -> bool:
        """It raised something that the run did not, as a model that needs a GPU does."""
        if not self.findings or self.findings[0].rule != RANK_FAILED.id:
            return False
        cause = self.incident.causes()[0]
        # A CPU and a GPU word the same fault differently.
        is_alike = (
            self.findings[0].message.split(": ")[1:2] == cause.message.split(": ")[1:2] or "CUDA" in cause.message
        )
        return not (cause.rule == RANK_FAILED.id and is_alike)


def replay(folder: Path, incident: Incident, source: Source) -> Replay:
    """Raises UsageError if the step cannot be run."""
    if incident.step is None:
        why = listed(incident.left_out) if incident.left_out else "its cause is not in one rank's forward or backward"
        raise UsageError(f"{folder} holds no step to run again: {why}")
    framework = _framework(incident.step.adapter)
    cfg, model = _build(folder, incident, source, framework)
    result = Replay(incident, restore_model(model, folder, incident.step))
    forwards, remarks = read_batch(folder, incident.step, source.modules)
    result.remarks += remarks
    kept = {key: incident.settings.get(key, ()) for key in ("ignore", "warn", "stop")}
    on_bad_sample = "drop" if is_about_non_finite_values(incident.causes()[0]) else "stop"
    guard = Guard(on_bad_sample=on_bad_sample, report_after=0, abort_after=0, **kept)  # type: ignore[arg-type]
    guard.job.on_end, guard.investigator.seconds = lambda finished: None, math.inf
    hook_this_step = (framework.fit if framework else _fit_plain_loop)(guard, model, cfg)
    guard.history.steps.extend(each for each in incident.history if each.iteration != incident.iteration)
    with _as_its_rank(incident):
        try:
            guard.begin_step(incident.iteration)
            guard.history.first_loss, guard.history.first_weight_norm = incident.first_loss, incident.first_weight_norm
            hook_this_step()
            result.losses = _run_step(guard, model, forwards, incident.iteration or 0)
            guard.close()
        except Exception as error:
            guard.fail(error, explained_by=guard.adapter.explain(error))
    result.findings = [replace(each, rank=incident.rank) for each in errors_in(guard.findings)]

    def open_debugger() -> None:
        found = guard.investigator.found
        with _as_its_rank(incident):
            debug(guard.investigator.bench(), forwards[found.forward], found.origin)

    result.debug = open_debugger
    return result


def _framework(adapter: str) -> Any:
    """The module that builds and guards its models. None for a plain loop."""
    with hint_if_missing("this incident"):
        if adapter.startswith("detectron2"):
            return import_module("d2_ddp_guard.integrations.d2.replaying")
        return import_module("d2_ddp_guard.integrations.mm.replaying") if adapter == "mmdet" else None


def _build(folder: Path, incident: Incident, source: Source, framework: Any) -> tuple[Any, torch.nn.Module]:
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


def _fit_plain_loop(guard: Guard, model: torch.nn.Module, _: Any) -> Callable[[], None]:
    guard.job.reporter.reword = IN_KEYWORDS
    guard.attach(model)
    return lambda: None


def _run_step(guard: Guard, model: torch.nn.Module, forwards: list[Forward], iteration: int) -> dict[str, float]:
    losses: dict[str, torch.Tensor] = {}
    for forward in forwards:
        given = parts.fresh(forward, None)
        forward.random.restore()
        with guard.adapter.around_forward(iteration), torch.autocast("cpu", forward.autocast, bool(forward.autocast)):
            output = model(*given.arguments, **given.keywords)
        if terms := losses_in(output):
            torch.stack(list(terms.values())).sum().backward()
            losses |= {name: losses.get(name, 0) + term.detach() for name, term in terms.items()}
        elif not all(map(is_finite, tensors_in(output))):
            guard.probes.add_finding(predictions_not_finite("the model's output"))
    guard.after_backward(losses)
    guard.updates.before_update(torch.optim.SGD([{"params": list(model.parameters())}], lr=0.0))
    return {name: float(loss) for name, loss in losses.items()}


@contextmanager
def _as_its_rank(incident: Incident) -> Iterator[None]:
    """A group of one, for a model that calls collectives or asks for its rank."""
    with ExitStack() as undo:
        if incident.ranks > 1 and not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
            undo.enter_context(patch.object(dist, "get_rank", lambda group=None: incident.rank))
        yield
