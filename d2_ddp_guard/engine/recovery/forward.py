"""Gets a rank through a forward pass that has failed, since an exception would unwind the user's loop."""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from d2_ddp_guard.core import Finding, Tag, first_line
from d2_ddp_guard.diagnosis.precision import BFLOAT16, FLOAT32, float16_as
from d2_ddp_guard.diagnosis.rerun import OutOfTime
from d2_ddp_guard.diagnosis.search import raises_on_non_finite
from d2_ddp_guard.distributed.collectives import collective_log
from d2_ddp_guard.distributed.stopping.progress import Progress
from d2_ddp_guard.engine.diagnoser import Diagnoser
from d2_ddp_guard.engine.recovery.criterion import RAISED_ON_NAN, criteria_in, run_criterion
from d2_ddp_guard.engine.recovery.outputs import (
    Flaw,
    OutputTemplate,
    bad_losses_in,
    flaws_of,
    in_float32,
    make_harmless,
)
from d2_ddp_guard.engine.recovery.remedies import Recoverer
from d2_ddp_guard.engine.runner import Runner
from d2_ddp_guard.engine.snapshots.snapshot import Snapshot
from d2_ddp_guard.pytorch import torch_private
from d2_ddp_guard.pytorch.randomness import RandomState
from d2_ddp_guard.runtime.boundary import must_pass
from d2_ddp_guard.runtime.module_calls import stand_in_for
from d2_ddp_guard.step.adapter import loss_terms
from d2_ddp_guard.step.calls import Call, Forward, autocast_type
from d2_ddp_guard.step.rules import losses as rules
from d2_ddp_guard.step.rules.memory import is_out_of_memory
from d2_ddp_guard.step.state import Loop, StepState
from d2_ddp_guard.stored.runs import Step

_FAILED = object()
"""Stands for the output of a repeated pass that was of no use. A model may well return None."""


class ForwardRescue:
    """Wraps the model's forward pass, inside any DDP wrapper.

    After an overflow of float16 it runs the pass again in a wider dtype. After any other fault it hands the loop a
    harmless output, and leaves the fault in `step.fault`, so that all ranks skip the update. A pass that holds
    collectives is never repeated or replaced, since the other ranks would not match them.
    """

    def __init__(self, progress: Progress, runner: Runner, diagnoser: Diagnoser, recoverer: Recoverer) -> None:
        self._progress = progress
        self._runner = runner
        self._diagnoser = diagnoser
        self._recoverer = recoverer
        self._thread = threading.get_ident()
        self._criteria: list[Any] = []
        self._is_inside = False
        self._first_step: Step | None = None
        self._usual_flaws = Flaw.NONE
        """What the outputs hold on purpose, as those of the first step that passed have shown."""
        self._template: OutputTemplate | None = None
        self._may_enter_float16 = True
        """False once a failed pass has been run again, and has entered no float16 autocast of its own."""
        self._is_due_to_nan: dict[Any, bool] = {}
        """Says of each line that has raised whether a value that is not finite was the cause."""

    def hook(
        self, step: StepState, consumer: torch.nn.Module | None, on_new_output: Callable[[Any, Any], None]
    ) -> None:
        """Wraps the model's calls in this step. Those of a model with no hooks and no wrapper come through `call`."""
        model, self._thread = step.run.model, threading.get_ident()
        if step.number <= 2:
            is_compiled = model.outer not in (model.wrapper, model.module) or not model.takes_hooks
            self._criteria = [] if is_compiled else criteria_in(model.module)
        for criterion in {*self._criteria, *([] if consumer is None else [consumer])}:
            handler = partial(self._call_criterion, step, criterion)
            step.undo.callback(stand_in_for(criterion, partial(step.run.boundary.around, handler)))
        if model.wrapper is model.outer and model.takes_hooks:
            inner, handler = model.outer.module, partial(self.call, step, None)
        elif model.hooks and not model.wrapper:  # the hooks run inside the call, and see only its first output
            inner, handler = model.outer, partial(self.call, step, on_new_output)
        else:
            return
        step.undo.callback(stand_in_for(inner, partial(step.run.boundary.around, handler)))

    @torch_private.never_compiled
    def call(
        self,
        step: StepState,
        on_new_output: Callable[[Any, Any], None] | None,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """Returns the result of `function`, which runs the model, or what takes its place."""
        if self._is_inside or not self._takes_part(step):
            return function(*arguments, **keywords)
        self._is_inside = True
        try:
            output, is_new = self._run(step, function, Call(arguments, keywords))
        finally:
            self._is_inside = False
        if is_new and on_new_output:
            on_new_output(None, output)
        return output

    @torch_private.never_compiled
    def _call_criterion(
        self,
        step: StepState,
        criterion: torch.nn.Module,
        function: Callable[..., Any],
        /,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if not self._takes_part(step):
            return function(*arguments, **keywords)
        if self._recoverer.is_in_a_rise and not self._is_inside:
            step.criterion = criterion, Call(arguments, keywords)
        is_covered = self._is_inside and not step.run.forward_communicates  # so `call` can replace the whole pass
        return run_criterion(self._runner, step, function, Call(arguments, keywords), boxes_only=is_covered)

    def _takes_part(self, step: StepState) -> bool:
        is_the_steps = threading.get_ident() == self._thread and torch_private.current_backward() < 0
        if self._progress.is_diagnosing or not (is_the_steps and torch.is_grad_enabled()):
            return False
        is_recorded = torch_private.is_traced() or torch_private.is_capturing()
        return step.model.training and not is_recorded and self._recoverer.may_rescue(step)

    def _run(self, step: StepState, function: Callable[..., Any], call: Call) -> tuple[Any, bool]:
        """Returns the output for the loop, and whether that is another object than `function` has returned."""
        if not self._recoverer.precision:
            return self._attempt(step, function, call)
        step.is_widened = True
        with float16_as(self._recoverer.precision, step.run.model.device):
            return in_float32(self._attempt(step, function, call)[0]), True

    def _attempt(self, step: StepState, function: Callable[..., Any], call: Call) -> tuple[Any, bool]:
        run = step.run
        in_float16 = autocast_type(run.model.device.type) is torch.float16
        may_overflow = in_float16 or (self._may_enter_float16 and run.setup.loop is not Loop.STOCK_TRAINER)
        # The wrapper has moved the batch to the device since the step recorded it.
        moved = Forward.of(call, run.model.device, 0) if may_overflow and run.model.wrapper else None
        earlier_collective = collective_log.latest()
        try:
            output = function(*call.arguments, **call.keywords)
        except Exception as error:
            is_alone = run.forward_communicates is False and collective_log.latest() is earlier_collective
            if not (is_alone and self._template and (fault := self._cause_of(step, error))):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
        else:
            run.forward_communicates = run.forward_communicates or collective_log.latest() is not earlier_collective
            return self._checked(step, output, moved, in_float16=in_float16, may_overflow=may_overflow)
        self._runner.run("undo", step)
        may_be_overflow = may_overflow and Tag.NOT_FINITE in fault.tags
        if may_be_overflow and (again := self._run_wider(step, moved, fault)) is not _FAILED:
            return again, True
        step.fault = step.fault or fault
        return self._template.filled(step.model, run.model.device), True

    def _checked(
        self, step: StepState, output: Any, moved: Forward | None, *, in_float16: bool, may_overflow: bool
    ) -> tuple[Any, bool]:
        run = step.run
        if self._first_step is None or self._first_step.skipped or self._first_step is run.history.current:
            self._learn_from(step, output)
            return output, False
        if run.setup.loop is Loop.STOCK_TRAINER and not in_float16:  # its loop gets as far as the vote with any loss
            return output, False
        flaws = flaws_of(output) & ~self._usual_flaws
        if not flaws:
            return output, False
        bad_losses = bad_losses_in(output)
        fault = next(iter(bad_losses), rules.predictions_not_finite("the model's output"))
        may_be_a_mask = not (Flaw.NAN in flaws or bad_losses)
        if not may_be_a_mask:
            make_harmless(output)
        if (in_float16 if may_be_a_mask else may_overflow) and not run.forward_communicates:
            random, buffers = RandomState.now(run.model.device), Snapshot(dict(step.model.named_buffers()))
            self._runner.run("undo", step)
            if (again := self._run_wider(step, moved, fault)) is not _FAILED:
                return again, True
            random.restore(run.model.device)  # the first pass counts after all
            buffers.restore(dict(step.model.named_buffers()))
        if may_be_a_mask:
            self._usual_flaws |= Flaw.INFINITY
        else:
            step.fault = step.fault or fault
        return output, False

    def _learn_from(self, step: StepState, output: Any) -> None:
        self._first_step, self._usual_flaws = step.run.history.current, flaws_of(output)
        if loss_terms(output):  # or the criterion is outside the model, and has no exception to get past
            with suppress(Exception):  # it may hold something that cannot be copied
                self._template = OutputTemplate(output)

    def _cause_of(self, step: StepState, error: Exception) -> Finding | None:
        """Returns the fault behind an exception, if skipping the step is its remedy. Any other is the script's."""
        if must_pass(error) or not step.forwards:
            return None
        if is_out_of_memory(error):
            if step.run.setup.loop is not Loop.STOCK_TRAINER:  # the script may wait for it, to try a smaller batch
                return None
            causes = self._runner.run("explain", step, error, (), reports=False)
            return next((each for each in causes if self._recoverer.has_remedy_for(step, each)), None)
        if known := self._runner.ask("explain", error, ()):
            return known[0] if Tag.NOT_FINITE in known[0].tags else None  # type: ignore[no-any-return]
        if not isinstance(error, RAISED_ON_NAN):
            return None
        frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
        place = type(error), frame.f_code, line
        if place not in self._is_due_to_nan:
            self._is_due_to_nan[place] = False
            with suppress(OutOfTime), self._diagnoser.rerunning(step) as rerunner:
                self._is_due_to_nan[place] = raises_on_non_finite(rerunner, step.forwards[-1])
        fault = replace(rules.predictions_not_finite("the model"), evidence=[f"it raised {first_line(error)}"])
        return fault if self._is_due_to_nan[place] else None

    def _run_wider(self, step: StepState, moved: Forward | None, fault: Finding) -> Any:
        """Runs the last forward pass again with float32's range. Returns its output if sound, or else `_FAILED`."""
        device = step.run.model.device
        forward = moved or (step.forwards[-1] if step.has_all_forwards else None)
        if forward is None or forward.was_edited():
            return _FAILED
        has_bfloat16 = device.type != "cuda" or torch.cuda.is_bf16_supported()
        # bfloat16 needs no more memory than the step had, but not every operation takes it.
        for precision in (BFLOAT16, FLOAT32) if has_bfloat16 else (FLOAT32,):
            forward.random.restore(device)
            with float16_as(precision, device) as asked:
                output = self._run_again(step, forward)
            if not asked:
                self._may_enter_float16 = False
                break
            if output is _FAILED:
                continue
            if flaws_of(output) & ~self._usual_flaws:
                break
            self._recoverer.note_overflow(fault, precision)
            step.is_widened = True
            return in_float32(output)
        return _FAILED

    def _run_again(self, step: StepState, forward: Forward) -> Any:
        """Returns the model's output, or `_FAILED` if it raises."""
        adapter = step.run.adapter
        try:
            with self._diagnoser.rerunning(step), adapter.forward_context(step.iteration or 0):
                return adapter.run_model(step.model, Call(forward.arguments, forward.keywords))
        except Exception as error:
            if must_pass(error):
                raise
        self._runner.run("undo", step)
        return _FAILED
