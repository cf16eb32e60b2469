"""From what running a failed step again has shown, and from the steps before it, to its cause and the advice."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from d2_ddp_guard.core import MAX_EXAMPLES, Finding, Tag, Terms, counted, listed
from d2_ddp_guard.step.rules.losses import TRAINING_DIVERGED
from d2_ddp_guard.stored.runs import Step

_STEPS_SHOWN = 5
_RISE, _STEEP_RISE = 10, 100
# A sound update moves the weights by well under a hundredth of their norm.
_WILD_UPDATE = 0.3


@dataclass(frozen=True)
class Origin:
    """Where the first value that is not finite arose."""

    module: str | None
    """Its name, which is empty for the model itself. None if the value came with the batch."""
    kind: str = ""
    in_backward: bool = False
    operation: str = ""
    line: str = ""
    largest_input: float | None = None
    moment: int | None = None
    """Its place among the events of the forward pass, for stopping there."""

    @property
    def place(self) -> str:
        return f"{self.module} ({self.kind})" if self.module else f"the model's own forward ({self.kind})"


@dataclass
class Diagnosis:
    """Filled in as far as time allows."""

    fails_again: bool | None = None
    """None if running it again could not tell."""
    forward: int = 0
    """Which of the step's forward passes."""
    remark: str = ""
    """Why it goes no further."""
    origin: Origin | None = None
    loss_terms: list[str] = field(default_factory=list)
    """Those whose own gradient is not finite."""
    spoilt_weights: list[str] = field(default_factory=list)
    overflows: bool = False
    """It fails in float16, and passes with more range."""
    weight_norm: float = 0.0
    images: int = 0
    """How many were run one by one."""
    guilty: dict[int, list[int]] | None = None
    """The images that fail alone, by their place in the step, each with the objects that explain it."""

    @property
    def passes_without_them(self) -> bool:
        guilty = self.guilty or {}
        return any(guilty.values()) or 0 < len(guilty) < self.images

    @property
    def at_fault(self) -> dict[int, list[int]]:
        """`guilty`, unless that is every image of several."""
        return (self.guilty or {}) if self.passes_without_them or self.images == 1 else {}


@dataclass(frozen=True)
class Trend:
    """The sound steps before a failure."""

    steps: Sequence[Step]
    first_loss: float | None = None
    first_weight_norm: float | None = None

    @classmethod
    def before(cls, iteration: int | None, history: Sequence[Step], *firsts: float | None) -> "Trend":
        earlier = [each for each in history if iteration is None or each.iteration < iteration]
        return cls([each for each in earlier if not each.skipped and math.isfinite(_total(each))], *firsts)

    @property
    def losses(self) -> list[float]:
        return [_total(step) for step in self.steps if step.losses]

    @property
    def norms(self) -> list[float]:
        norms = (step.gradient_norm for step in self.steps)
        return [norm for norm in norms if norm is not None and math.isfinite(norm)]

    def update_size(self, weight_norm: float) -> float:
        """The largest of the last updates, as plain SGD would make it, against the weights."""
        sizes = [(each.learning_rate or 0) * (each.gradient_norm or 0) for each in self.steps[-3:]]
        return max(filter(math.isfinite, sizes), default=0.0) / weight_norm if weight_norm else 0.0

    def has_run_away(self, weight_norm: float, *, rise: float) -> bool:
        growth = self.weight_growth(weight_norm)
        # Clipping, Adam and a loss scale all make the true update smaller, so the weights must bear it out.
        is_wild = self.update_size(weight_norm) >= _WILD_UPDATE and growth >= _WILD_UPDATE * rise
        rises = (_rise(self.losses, self.first_loss), _rise(self.norms, None) / _RISE, growth / _RISE)
        return is_wild or max(rises) >= rise

    def weight_growth(self, weight_norm: float) -> float:
        return weight_norm / self.first_weight_norm if self.first_weight_norm else 0.0

    def in_words(self) -> list[str]:
        series = {"loss": self.losses, "gradient norm": self.norms}
        return [
            f"{name} in the steps before: {', '.join(f'{each:.3g}' for each in values[-_STEPS_SHOWN:])}"
            + (f" (earlier about {_baseline(values):.3g})" if len(values) > _STEPS_SHOWN else "")
            for name, values in series.items()
            if values
        ] or ["no sound step came before this one"]


def _total(step: Step) -> float:
    return sum(step.losses.values())


def _baseline(values: Sequence[float]) -> float:
    return median(values[: max(1, len(values) // 2)])


def _rise(values: Sequence[float], first: float | None) -> float:
    if len(values) < 2:
        return 0.0
    baseline = _baseline(values) if first is None else min(_baseline(values), max(first, 1.0))
    return max(values[-3:]) / max(abs(baseline), 0.1)


def with_cause(
    finding: Finding, found: Diagnosis, trend: Trend, culprits: Sequence[Mapping[str, Any]], terms: Terms
) -> Finding:
    """`culprits` describes `found.guilty`: an example for each object, or else for each image."""
    evidence = [*finding.evidence, *_what_was_seen(found), *trend.in_words()]
    if trend.has_run_away(found.weight_norm, rise=_STEEP_RISE if found.passes_without_them else _RISE):
        rate = next((step.learning_rate for step in reversed(trend.steps) if step.learning_rate), None)
        return replace(
            finding,
            rule=TRAINING_DIVERGED.id,
            tags=TRAINING_DIVERGED.tags | Tag.BLAMES_THE_RATE,
            message=f"training diverged, most likely because the learning rate is too high: {finding.message}",
            evidence=[*evidence, *_why_not_a_sample(trend, found, rate)],
            examples=culprits[:MAX_EXAMPLES] if found.passes_without_them else finding.examples,
            fix=f"lower {terms.learning_rate} at least tenfold, lengthen the warm-up or clip the gradients; "
            "then resume from a checkpoint from before the loss rose",
        )
    names_a_sample = bool(found.at_fault)
    return replace(
        finding,
        evidence=evidence,
        examples=culprits[:MAX_EXAMPLES] if names_a_sample else finding.examples,
        fix=_advice(found, finding.fix, names_a_sample, terms, was_calm=len(trend.steps) > 1),
    )


def _why_not_a_sample(trend: Trend, found: Diagnosis, rate: float | None) -> list[str]:
    growth = trend.weight_growth(found.weight_norm)
    told = f", and the weights have grown to {growth:.2g} times their first norm" if growth >= 2 else ""
    return [f"the learning rate was {rate:.3g}{told}"] if rate else []


def _what_was_seen(found: Diagnosis) -> list[str]:
    lines = []
    if found.spoilt_weights:
        lines.append(f"these weights were not finite before the step: {listed(found.spoilt_weights, 3)}")
    if found.origin:
        lines += _origin_in_words(found.origin)
    if found.overflows:
        lines.append("a value leaves the range of float16, which ends at 65,504: in bfloat16 the step is finite")
    if found.loss_terms:
        lines.append(f"the gradient comes from {listed(found.loss_terms)}")
    if found.guilty is not None:
        lines.append(_images_in_words(found.guilty, found.images))
    return [*lines, *filter(None, [found.remark])]


def _origin_in_words(origin: Origin) -> list[str]:
    if origin.module is None:
        return ["the batch itself holds NaN or infinite values"]
    direction = "backward" if origin.in_backward else "forward"
    lines = [f"first not finite in the {direction} pass of {origin.place}"]
    if origin.operation:
        size = "" if origin.largest_input is None else f", on finite inputs up to {origin.largest_input:.3g}"
        lines.append(f"  in {origin.operation}{size}{f', at {origin.line}' if origin.line else ''}")
    return lines


def _images_in_words(guilty: Mapping[int, Sequence[int]], images: int) -> str:
    objects = sum(map(len, guilty.values()))
    if objects:
        them = "the annotation below" if objects == 1 else f"each of {counted(objects, 'annotation')}"
        return f"run again, the step fails with {them}, and passes without"
    if not guilty:
        return f"none of the {images} images fails when run alone, so it takes them together"
    if images == 1:
        return "this rank's batch has one image, and no single annotation explains it"
    if len(guilty) == images:
        return f"each of the {images} images fails when run alone, so no single one is at fault"
    return f"run one by one, {len(guilty)} of the {images} images fail{'s' if len(guilty) == 1 else ''}: see below"


def _advice(found: Diagnosis, general: str, names_a_sample: bool, terms: Terms, *, was_calm: bool) -> str:
    origin = found.origin
    skip = f"to train through such steps if they are rare, set {terms.setting('on_bad_step', 'skip')}"
    if found.spoilt_weights:
        return "load sound weights; if they turned bad during this run, look at the optimizer and at what edits them"
    if not found.fails_again:
        return general
    if origin and origin.module is None:
        return f"correct the image, or the {terms.mapper} or transform that makes NaN or Infinity of it; {skip}"
    if found.guilty and any(found.guilty.values()):
        return (
            f"remove or correct this annotation; if the file has it right, your {terms.mapper} or transforms spoil it: "
            f"filter out empty boxes after cropping; {skip}"
        )
    where = origin.place if origin else "the model"
    if found.overflows:
        return f"train in bfloat16, or turn autocast off around {where} and give it float32; {skip}"
    if origin and origin.in_backward:
        remedy = f"keep the input of that operation in {where} away from where its slope is infinite: add an epsilon, "
        remedy += "or clamp the input (torch.where on the result does not help)"
    else:
        remedy = f"keep {where} in range: clamp its input, add an epsilon, or compute it in float32"
    calm = "the steps before were calm, so the learning rate is not the cause: " if was_calm else ""
    return f"{calm}look at this image, and {remedy}; {skip}" if names_a_sample else f"{calm}{remedy}"
