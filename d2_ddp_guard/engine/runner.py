"""Makes every call into a check or an adapter, so that none can break training or turn off another."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar

import torch

from d2_ddp_guard.core import NOT_CHECKED, Finding, NotChecked, check_broke, not_checked
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.pytorch.finite import read_back
from d2_ddp_guard.runtime.boundary import must_pass
from d2_ddp_guard.runtime.module_hooks import ModuleHook
from d2_ddp_guard.step.adapter import Adapter
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import WAKING_METHODS, Check, Findings
from d2_ddp_guard.step.state import RunState, StepState

T = TypeVar("T")
_Method = Callable[..., Findings]
_Methods = list[tuple[Check, _Method]]


class Runner:
    """Calls the checks and the adapter of one session, and turns off each one that raises.

    Its loops call the checks directly. After a forward pass the processor's caches are cold, and then each layer of
    calls costs as much as a check does.
    """

    def __init__(self, job: Job, users_checks: Sequence[Check] = ()) -> None:
        self._job = job
        self._users_checks = users_checks
        self._broken: dict[Hashable, Any] = {}
        """Holds each owner that has raised, under its `_key`."""
        self.use(Adapter(), [])

    def use(self, adapter: Adapter, checks: Sequence[Check]) -> None:
        """Sets the adapter, and the guard's own checks. The adapter's checks and the user's run after those."""
        self._adapter, kind = adapter, type(adapter)
        self.adapters_methods = {name for name in vars(Adapter) if getattr(kind, name) is not getattr(Adapter, name)}
        """The methods that the adapter overrides. A step need not ask one whose default does nothing."""
        # The ranks must have the same checks, or their ballots would not fit. So with peers a failure here is left to
        # the boundary, which turns the guard off on all of them.
        adapters = adapter.checks() if self._job.comm.size > 1 else self.ask("checks")
        everyone = [*checks, *adapters, *self._users_checks]
        self._having = cache(partial(_methods_of, everyone))
        self._awake = cache(partial(_at_work, self._having))
        self._module_hooks = [
            (check, method, name, hook)
            for is_before in (True, False)
            for check, method in self._having("before_module" if is_before else "after_module")
            for name, hook in self.call(check, _hooks_of, check, is_before, default={}).items()
        ]

    def call(self, owner: Any, function: Callable[..., T], *arguments: Any, default: Any = None, label: str = "") -> T:
        """Calls `function` on behalf of `owner`. Once that has raised, which is reported, it returns `default`."""
        if not (self._broken and _key(owner) in self._broken):
            try:
                return function(*arguments)
            except Exception as error:
                self._absorb(error, owner, label)
        return default  # type: ignore[no-any-return]

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the adapter. Once that has raised, the default of `Adapter` answers."""
        own = getattr(self._adapter, method)
        if own not in self._broken:
            try:
                return own(*arguments)
            except Exception as error:
                self._absorb(error, own, method.replace("_", " "))
        return getattr(Adapter, method)(self._adapter, *arguments)

    def start(self, run: RunState) -> list[Finding]:
        """Returns the findings of every check's `on_start`."""
        answers = (self.call(check, _listed, method, run) for check, method in self._having("on_start"))
        return [finding for answer in answers for finding in answer or ()]

    def run(
        self, method: str, step: StepState, *arguments: Any, has_truths: bool = True, reports: bool = True
    ) -> list[Finding]:
        """Calls this method of every check that has it and is not skipped, and returns their findings.

        They are also reported at once, unless `reports` is false.
        """
        findings: list[Finding] = []
        probes, number = step.probes, math.inf if method in WAKING_METHODS else step.number
        for check, function in self._awake(method, has_truths):
            if number >= check.skip_until_step and id(check) not in self._broken:
                probes.owner = check
                try:
                    if found := function(step, *arguments):
                        findings += _as_findings(found)
                except Exception as error:
                    self._absorb(error, check)
        if findings and reports:
            self.report(step, findings)
        return findings

    def report(self, step: StepState, findings: Sequence[Finding]) -> None:
        """Reports what this rank has found in this step. An error stops the job from here."""
        self._job.report([each for each in findings if each.rule == NOT_CHECKED.id], on_every_rank=True)
        self._job.report(step.locate([each for each in findings if each.rule != NOT_CHECKED.id]), recurring=True)

    def hook_modules(self, step: StepState) -> None:
        """Hooks the modules that checks have asked for, until the step ends."""
        for check, method, name, hook in self._module_hooks:
            if step.number >= check.skip_until_step:
                handler = self._before_module if hook.is_before else self._after_module
                hook.install(partial(handler, step, check, method, name), step.undo, step.run.boundary)

    def forget_retired_checks(self) -> None:
        """Removes the checks that have finished for good from the cached lists that `run` goes through."""
        self._awake.cache_clear()

    def read_probes(self, step: StepState, *, has_crashed: bool = False) -> list[Finding]:
        """Reads all probes back from the device in one transfer, and returns what their judges find.

        The findings come in the order in which their probes were added, after those of the suspects.
        """
        probes, suspects = step.probes.take()
        try:
            values = read_back([each.tensors for each in probes])
        except Exception as error:  # find out whose they are, in a way that needs no memory
            if must_pass(error):
                raise
            values = [self.call(each.owner, _read_one_by_one, each.tensors) for each in probes]
        findings: list[Finding] = []
        for (owner, _, judge), read in zip(probes, values, strict=True):
            if not (self._broken and _key(owner) in self._broken):
                try:
                    if found := judge(read):
                        findings += _as_findings(found)
                except Exception as error:
                    self._absorb(error, owner)
        if not (findings or has_crashed):
            return findings
        causes = [each for owner, look in suspects for each in self.call(owner, look) or () if each not in findings]
        return step.locate(causes + findings)

    def ballot(self, step: StepState) -> list[int]:
        """Joins the ballots of all checks. A broken one keeps its width and sets a bit, so that all ranks drop it."""
        ballot: list[int] = []
        for check, _ in self._having("settle"):
            own: Sequence[int] | None = ()
            if id(check) in self._broken:
                own = None
            elif check.needs_vote and type(check).ballot is not Check.ballot:
                try:
                    own = list(map(int, check.ballot(step)))
                    if len(own) != check.ballot_width:
                        raise ValueError(f"a ballot of {len(own)} numbers, where ballot_width is {check.ballot_width}")
                except Exception as error:
                    self._absorb(error, check)
                    own = None
            ballot += [own is None, *(own or [0] * check.ballot_width)]
        return ballot

    def settle(self, step: StepState, tally: list[int]) -> None:
        """Gives each check its part of the tally. It is collective, and a check may make further collectives."""
        findings: list[Finding] = []
        end = 0
        for check, settle in self._having("settle"):
            start, end = end + 1, end + 1 + check.ballot_width
            if tally[start - 1]:
                self._broken[id(check)] = check
            elif check.needs_vote and id(check) not in self._broken:
                if check.ignores_empty_tallies and not any(tally[start:end]):
                    continue
                step.probes.owner = check
                try:
                    findings += settle(step, tally[start:end]) or ()
                except Exception as error:
                    # Other ranks may be waiting in a collective of this check. Only the boundary can release them.
                    is_shared = step.run.comm.size > 1 and not must_pass(error)
                    if is_shared and not self._job.has_failed_on_all_ranks(f"{step.run.rounds}/{start}"):
                        raise
                    self._absorb(error, check)
        if findings:
            self._job.report([replace(each, iteration=step.iteration) for each in findings], on_every_rank=True)

    def _before_module(self, step: StepState, check: Check, method: _Method, name: str, *call: Any) -> None:
        self._at_module(step, check, method, name, Call(*call))

    def _after_module(self, step: StepState, check: Check, method: _Method, name: str, _: Any, output: Any) -> None:
        self._at_module(step, check, method, name, output)

    def _at_module(self, step: StepState, check: Check, method: _Method, name: str, given: Any) -> None:
        step.probes.owner = check
        if findings := self.call(check, _listed, method, step, name, given):
            self.report(step, findings)

    def _absorb(self, error: Exception, owner: Any, label: str = "") -> None:
        """Reports an exception of `owner` and turns that off, unless the exception must reach the script."""
        if isinstance(error, NotChecked):
            self._job.report([error.finding], on_every_rank=error.finding.severity == "note")
        elif isinstance(error, torch.cuda.OutOfMemoryError):
            self._job.report([not_checked(label or _label_of(owner), "skipped in a step that left no GPU memory")])
        elif must_pass(error) or self._job.comm.is_in_flight:
            raise error
        else:
            self._broken[_key(owner)] = owner
            is_users = any(owner is each for each in self._users_checks)
            self._job.report([check_broke(label or _label_of(owner), error, is_users=is_users)])


def _key(owner: Any) -> Hashable:
    """Returns what identifies an owner. A user's check may be a dataclass, which has no hash."""
    return id(owner) if isinstance(owner, Check) else owner


def _label_of(owner: Any) -> str:
    return str(type(owner).__name__ if owner.label == Check.label else owner.label)


def _methods_of(checks: Sequence[Check], name: str) -> _Methods:
    return [(each, getattr(each, name)) for each in checks if getattr(type(each), name) is not getattr(Check, name)]


def _at_work(having: Callable[[str], _Methods], name: str, has_truths: bool) -> _Methods:
    """Leaves out the checks that have finished for good, and those that need ground truth if the batch has none."""
    awake = [each for each in having(name) if each[0].skip_until_step < math.inf or name in WAKING_METHODS]
    return [(check, method) for check, method in awake if has_truths or not check.needs_truths]


def _listed(method: Callable[..., Findings], *arguments: Any) -> list[Finding]:
    found = method(*arguments)
    return _as_findings(found) if found else []


def _as_findings(found: Any) -> list[Finding]:
    """Lists what a check has returned. Anything but findings must fail here, where it is blamed on that check."""
    findings = [found] if isinstance(found, Finding) else list(found)
    if strays := [each for each in findings if not isinstance(each, Finding)]:
        raise TypeError(f"a check gives findings, such as RULE.finding(message), and not a {type(strays[0]).__name__}")
    return findings


def _hooks_of(check: Check, before: bool) -> dict[str, ModuleHook]:
    return {name: ModuleHook(module, before=before) for name, module in check.modules().items()}


def _read_one_by_one(tensors: list[torch.Tensor]) -> list[float]:
    return [float(value) for tensor in tensors for value in tensor.detach().reshape(-1)]
