"""Answers what a job asks of a step that has failed: the exception's cause, the diagnosis and the incident."""

import re
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch

from d2_ddp_guard.core import Finding, Tag, errors_in, first_line, tags_of, terminal
from d2_ddp_guard.core.catalogue import is_built_in
from d2_ddp_guard.crashes.account import Account, account_of
from d2_ddp_guard.crashes.crash import Training
from d2_ddp_guard.diagnosis import experiments
from d2_ddp_guard.diagnosis.explain import explain
from d2_ddp_guard.diagnosis.incident.writing import write_incident
from d2_ddp_guard.diagnosis.rerun import Rerunner
from d2_ddp_guard.diagnosis.search import Diagnosis
from d2_ddp_guard.distributed.job import Job
from d2_ddp_guard.distributed.rules.failures import RANK_FAILED, device_fault
from d2_ddp_guard.distributed.stopping.crashes import finding_for
from d2_ddp_guard.distributed.stopping.diagnosing import SECONDS_TO_CONFIRM
from d2_ddp_guard.distributed.stopping.progress import Phase
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.snapshots.last_good import after_a_hang, with_last_good
from d2_ddp_guard.engine.snapshots.watch import DivergenceWatch
from d2_ddp_guard.runtime import module_hooks
from d2_ddp_guard.runtime.exceptions import is_raised_by_hand
from d2_ddp_guard.runtime.objects import replaced
from d2_ddp_guard.runtime.symptoms import is_device_fault
from d2_ddp_guard.step.checks.failed_batch import refused_label
from d2_ddp_guard.step.rules.recovery import would_recover
from d2_ddp_guard.step.state import Loop, StepState


class Diagnoser:
    """Implements `StepDiagnoser` for a session. That protocol documents the methods."""

    def __init__(self, job: Job, runner: Runner, step: StepState, watch: DivergenceWatch) -> None:
        self.seconds, self.found = 15.0, Diagnosis()
        self.step = step
        self.earlier_step: StepState | None = None
        """The earlier step that made the gradients not finite, under gradient accumulation."""
        self._job, self._runner, self._watch = job, runner, watch

    def explain(self, error: BaseException, known: Sequence[Finding]) -> list[Finding]:
        """Returns the finding that caused an exception, such as bad anchors or a bad loss, if the step shows one."""
        step, suspects, device = self.step, [], self.step.run.model.device
        try:
            if not is_device_fault(error):
                if re.search("CUBLAS_STATUS|CUDNN_STATUS", str(error)):  # they report a lost device as their own fault
                    torch.cuda.current_stream(device if device.type == "cuda" else None).query()
                if step.losses:
                    self._runner.run("probe", step, reports=False)
                suspects = self._runner.read_probes(step, has_crashed=True)
        except RuntimeError as later:
            error = later if is_device_fault(later) else error
        if is_device_fault(error):
            step.run.device_is_lost = True
            return [self._device_fault(error)]
        files = self._files_being_read()
        suspects += step.locate([*known, *self._runner.ask("explain", error, files)])
        suspects += step.locate(self._runner.run("explain", step, error, files, reports=False))
        causes = errors_in(step.run.settings.apply_policy(suspects))[:1]
        if causes and Tag.NOT_FINITE in causes[0].tags and self._job.progress.in_model:
            traceback.clear_frames(error.__traceback__)  # the diagnosis needs the memory of the failed pass
        return [replace(each, iteration=self._job.progress.iteration) for each in causes]

    def describe(self, error: Exception) -> Finding:
        """Returns the finding for an exception that the script may yet catch, with its cause if the batch shows one.

        Unlike `explain`, it leaves the step and the exception's frames as they are.
        """
        step, progress = self.step, self._job.progress
        if is_device_fault(error):
            return self._device_fault(error)
        with suppress(RuntimeError):  # the device may be lost
            found = [] if progress.is_loading else self._runner.run("explain", step, error, (), reports=False)
            suspects = step.locate(found)
            if causes := errors_in(step.run.settings.apply_policy(suspects)):
                return causes[0]
        return finding_for(error, self.account_of(error), self._job.comm.rank, progress.phase_name, progress.iteration)

    def account_of(self, error: BaseException) -> Account:
        step, model = self.step, self.step.run.model
        is_of_the_batch = (step.forwards or step.truths) and not (step.updated or self._job.progress.is_loading)
        training = Training(
            rank=self._job.comm.rank,
            model=model.module if model.parameters else None,
            wrapper=model.wrapper,
            passed=step.passed_before(),
            batch=step.batch() if is_of_the_batch else None,
            images=step.images,
            forwards=len(step.forwards),
        )
        account = account_of(error, training)
        is_of_a_step = is_of_the_batch or account.phase is None
        images = self._images() if is_of_a_step or self._files_being_read() else ()
        return replace(account, examples=list(map(step.with_file, account.examples or images)))

    def confirm(self, account: Account, error: BaseException) -> Account:
        step = self.step
        if not step.forwards or step.is_judged or step.run.model.is_sharded or step.run.device_is_lost:
            return account
        rerunner = replace(self.rerunner(), deadline=time.monotonic() + SECONDS_TO_CONFIRM)
        try:
            self._job.progress.is_diagnosing = True
            step.undo.close()
            return experiments.confirm(account, error, step, rerunner, is_in_model=self._job.progress.in_model)
        except Exception as failure:
            return replace(account, facts=[*account.facts, f"the step could not be run again: {first_line(failure)}"])
        finally:
            self._job.progress.is_diagnosing = False

    def _images(self) -> Sequence[dict[str, Any]]:
        return [{"file_name": name} for name in self._files_being_read()] or self.step.images

    def can_diagnose(self, errors: list[Finding]) -> bool:
        step = self.earlier_step or self.step
        return Tag.NOT_FINITE in errors[0].tags and bool(step.forwards) and not step.run.model.is_sharded

    def diagnose(self, errors: list[Finding]) -> tuple[list[Finding], bool]:
        try:
            self._job.progress.is_diagnosing = True
            self.undo(errors)
            explained, self.found = explain(errors[0], self.earlier_step or self.step, self.rerunner())
            return [explained, *errors[1:]], bool(self.found.fails_again)
        except Exception as error:
            return _with_evidence(errors, f"the diagnosis itself failed: {first_line(error)}"), False
        finally:
            self._job.progress.is_diagnosing = False

    def examine(self, step: StepState, symptom: Finding) -> tuple[Finding, Diagnosis]:
        """Diagnoses a step that will go on afterwards. Unlike `diagnose`, it leaves the step's hooks in place."""
        try:
            with self.rerunning(step) as rerunner:
                return explain(symptom, step, rerunner)
        except Exception as error:
            return _with_evidence([symptom], f"the diagnosis itself failed: {first_line(error)}")[0], Diagnosis()

    @contextmanager
    def rerunning(self, step: StepState) -> Iterator[Rerunner]:
        """Hides the guard's own calls of the model from the hooks of a step that is still under way."""
        with replaced(self._job.progress, is_diagnosing=True), replaced(step, is_rerunning=True), module_hooks.muted():
            yield self.rerunner(step)

    def record(self, errors: list[Finding], error: BaseException | None = None) -> list[Finding]:
        step, progress = self.earlier_step or self.step, self._job.progress
        if self._would_recover(errors[0]):
            errors = [would_recover(errors[0], step.run.adapter.terms), *errors[1:]]
        if progress.in_training and (folder := self._job.reporter.output_dir):
            errors = [with_last_good(errors[0], self.step, self.found, self._watch.sound, folder), *errors[1:]]
        return self.store(step, errors, self.found, error)

    def save_snapshot(self) -> None:
        if (folder := self._job.reporter.output_dir) and (told := after_a_hang(self.step, self._watch.sound, folder)):
            terminal.say(told)

    def _would_recover(self, cause: Finding) -> bool:
        """True if `recover` has a remedy that the advice of this finding does not mention."""
        run, is_in_forward = self.step.run, self._job.progress.in_model
        is_skippable = Tag.BLAMES_THE_BATCH in cause.tags and run.setup.loop is Loop.STOCK_TRAINER and is_in_forward
        return not run.settings.recovers and (is_skippable or Tag.BLAMES_THE_RATE in cause.tags)

    def store(
        self, step: StepState, errors: list[Finding], found: Diagnosis, error: BaseException | None = None
    ) -> list[Finding]:
        """Writes the incident of a step, and returns `errors` with the command that replays it."""
        progress, cause = self._job.progress, errors[0]
        is_in_a_pass = progress.in_model or step.run.device_is_lost or Phase.FORWARD <= progress.phase <= Phase.VOTE
        if error and step.forwards and not step.updated:  # a plain loop has ended before the guard sees why
            is_in_a_pass = is_in_a_pass or not is_raised_by_hand(error)
        if self._job.reporter.output_dir is None or (
            error and not (progress.in_training or is_in_a_pass or cause.tags)
        ):
            return errors
        is_own = is_in_a_pass and cause.rank is not None and Tag.NEEDS_PEERS not in cause.tags
        is_own = is_own and is_built_in(cause.rule)  # a replay does not run the user's checks
        if error and cause.rule == RANK_FAILED.id and not step.run.device_is_lost:  # nor code outside the model
            is_own = is_own and bool(progress.in_model or step.losses)
        try:
            step.images = step.images or list(self._images())
            info, can_replay = self._runner.ask("replay_info"), is_own or Tag.NOT_FINITE in cause.tags
            return write_incident(self._job, step, info, errors, found, error, can_replay=can_replay)
        except Exception as failure:
            return _with_evidence(errors, f"no incident could be written: {first_line(failure)}")

    def undo(self, errors: list[Finding]) -> None:
        self.step.undo.close()
        if errors and Tag.NOT_FINITE in tags_of(errors[0].rule):
            with suppress(RuntimeError):  # the device may be lost
                self._runner.run("undo", self.step, reports=False)

    def rerunner(self, step: StepState | None = None) -> Rerunner:
        step, deadline = step or self.earlier_step or self.step, time.monotonic() + self.seconds
        return Rerunner(
            step.run.model.module, step.run.adapter, step.iteration or 0, deadline, step.run.model.moves_inputs
        )

    def _device_fault(self, error: BaseException) -> Finding:
        step = self.step
        classes = self._runner.ask("compared_count") if any(each.labels is not None for each in step.truths) else None
        labels = errors_in(step.run.settings.apply_policy(refused_label(step, error)))
        return step.locate(labels or [device_fault(error, self._job.comm.rank, classes)])[0]

    def _files_being_read(self) -> Sequence[str]:
        progress = self._job.progress
        return progress.files_being_read() if progress.phase is Phase.DATA else ()


def _with_evidence(errors: list[Finding], line: str) -> list[Finding]:
    return [replace(errors[0], evidence=[*errors[0].evidence, line]), *errors[1:]]
