"""Words what `on_bad_step="recover"` has done, or would have done."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from d2_ddp_guard.core import Finding, Rule, Tag, Vocabulary, counted, first_line, listed
from d2_ddp_guard.step.rules.losses import TRAINING_DIVERGED
from d2_ddp_guard.stored.runs import RAISE_PRECISION, ROLL_BACK, SKIP, Recovery

FLOAT16_OVERFLOW = Rule(
    "float16-overflow",
    "warning",
    cause="With `on_bad_step` at `recover`, a forward pass has overflowed in float16, and was run again in bfloat16 "
    "or float32.",
    unguarded="The loss is NaN, or a matcher raises `matrix contains invalid numeric entries`.",
    remedy="Train in bfloat16, or turn autocast off around the module that the finding names.",
)

_MOST_KINDS_SUMMED_UP = 5
_DONE = {SKIP: "skipped a batch", RAISE_PRECISION: "ran a step again without float16", ROLL_BACK: "rolled back"}


def overflowed(symptom: Finding, where: str | None) -> Finding:
    """Returns the warning for a forward pass that has passed in a wider dtype. `symptom` is how it failed at first."""
    fix = f"train in bfloat16, or turn autocast off around {where or 'the part that overflows'} and give it float32"
    message = "a value left the range of float16 in the forward pass"
    return replace(symptom, rule=FLOAT16_OVERFLOW.id, severity="warning", message=message, fix=fix, tags=Tag.NONE)


def with_precision(finding: Finding, precision: str, terms: Vocabulary, *, is_redone: bool, stays: bool) -> Finding:
    told = [f"the guard ran it again in {precision}, and the step went on ({_setting(terms)})"] * is_redone
    told += [f"float16 has overflowed before, so from now on all ranks run the model in {precision}"] * stays
    return replace(finding, evidence=[*finding.evidence, *told])


def repeated(error: Finding, fix: str, culprits: Sequence[Mapping[str, Any]]) -> Finding:
    """Returns `error` with what the diagnosis of an earlier step like it has found."""
    told = "an earlier step failed in the same way, so this one was not diagnosed"
    return replace(error, evidence=[*error.evidence, told], fix=fix, examples=culprits or error.examples)


def skipped(finding: Finding, terms: Vocabulary) -> Finding:
    told = f"all ranks skipped this update and went on ({_setting(terms)})"
    return replace(finding, severity="warning", evidence=[*finding.evidence, told])


def blamed_on_the_updates(finding: Finding, proof: str) -> Finding:
    return replace(
        finding,
        rule=TRAINING_DIVERGED.id,
        tags=TRAINING_DIVERGED.tags | Tag.BLAMES_THE_RATE,
        message=f"training diverged, most likely because the learning rate is too high: {finding.message}",
        evidence=[*finding.evidence, proof],
    )


def stayed_high(level: float, loss: float, steps: int, proof: str) -> Finding:
    return TRAINING_DIVERGED.finding(
        f"training diverged: the loss rose from about {level:.3g}, and is {loss:.3g} after {counted(steps, 'step')}",
        severity="warning",
        tags=Tag.BLAMES_THE_RATE,
        evidence=[proof],
        fix="lower the learning rate, lengthen the warm-up or clip the gradients",
    )


def rolled_back(finding: Finding, iteration: int, harmful: float, ceiling: float, terms: Vocabulary) -> Finding:
    told = [
        f"all ranks went back to the weights and the optimizer's state of iteration {iteration:,}, and go on with a "
        f"learning rate of at most {ceiling:g} in place of {harmful:.3g} ({_setting(terms)})",
        "the schedule and its logged rate are unchanged; a copy of the weights outside the model, such as an EMA, was "
        "not rolled back, and nor was a checkpoint that has been saved since",
    ]
    fix = f"set {terms.learning_rate} to at most {ceiling:g}, and see that no schedule raises it above that"
    return replace(finding, severity="warning", evidence=[*finding.evidence, *told], fix=fix)


def rollbacks_spent(count: int) -> str:
    return f"the guard has gone back to a snapshot {count} times, each with a lower learning rate, and tries no more"


def would_recover(finding: Finding, terms: Vocabulary) -> Finding:
    """Adds what `recover` would have done, to a stop for the learning rate or for the memory of one batch."""
    is_the_rate = Tag.BLAMES_THE_RATE in finding.tags
    remedy = "gone back to earlier weights and lowered the learning rate" if is_the_rate else "skipped this batch"
    return replace(finding, evidence=[*finding.evidence, f"with {_setting(terms)}, the guard would have {remedy}"])


def resume_from(folder: str, iteration: int, terms: Vocabulary) -> str:
    return (
        f"the last good weights and the trainer's state are saved; to go on at iteration {iteration:,}, set "
        f"{terms.output_dir} to {folder} and run with --resume, which is resume_or_load(resume=True)"
    )


def start_from(checkpoint: str, iteration: int, terms: Vocabulary) -> str:
    return (
        f"the last good weights, from before iteration {iteration:,}, are saved; to go on from them, set "
        f"{terms.weights} to {checkpoint} and start a new run, without --resume"
    )


def not_saved(error: Exception) -> str:
    return f"the last good weights could not be saved: {first_line(error)}"


def summary_of(recoveries: Sequence[Recovery]) -> Iterator[str]:
    """Yields a line for each kind of recovery, with its last cause and what would avoid it."""
    kinds: dict[tuple[str, str], list[Recovery]] = {}
    for each in recoveries:
        kinds.setdefault((each.remedy, each.rule), []).append(each)
    for (remedy, rule), alike in list(kinds.items())[:_MOST_KINDS_SUMMED_UP]:
        when = listed([f"{it.iteration:,}" + ("" if it.back_to is None else f" (to {it.back_to:,})") for it in alike])
        fix = next((each.fix for each in alike if remedy == RAISE_PRECISION), alike[-1].fix)  # only it was diagnosed
        yield f"{_DONE[remedy]} at iteration{'s' * (len(alike) > 1)} {when}, for {rule}; to avoid that: {fix}"


def _setting(terms: Vocabulary) -> str:
    return terms.setting("on_bad_step", "recover")
