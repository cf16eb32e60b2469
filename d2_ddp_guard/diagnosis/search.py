"""Narrows a failed step down: to a module, a loss term, an image and an annotation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from d2_ddp_guard.core import MAX_EXAMPLES, first_line
from d2_ddp_guard.diagnosis import parts
from d2_ddp_guard.diagnosis.layout import Layout
from d2_ddp_guard.diagnosis.precision import BFLOAT16, FLOAT16, float16_as
from d2_ddp_guard.diagnosis.rerun import Outcome, OutOfTime, Rerunner, gradients_on_the_host
from d2_ddp_guard.diagnosis.tracing import NonFiniteOrigin, Tracer
from d2_ddp_guard.pytorch.finite import norm_of, with_nan_or_plus_inf
from d2_ddp_guard.step.calls import Forward

_NOT_REPRODUCED = "it did not reproduce: run again with the same batch, weights and random state, the step is finite"


@dataclass
class Diagnosis:
    """Filled in as far as time allows."""

    fails_again: bool | None = None
    """None if running it again could not tell."""
    raises: bool = False
    """True if the model's own forward pass raises."""
    forward: int = 0
    """Which of the step's forward passes."""
    remark: str = ""
    """Why it goes no further."""
    origin: NonFiniteOrigin | None = None
    loss_terms: list[str] = field(default_factory=list)
    """Those whose own gradient is not finite."""
    spoilt_weights: list[str] = field(default_factory=list)
    in_float16: bool = False
    """True if the forward pass runs under float16 autocast, which the model itself may enter."""
    overflows: bool = False
    """It fails in float16, and passes in a wider dtype."""
    weight_norm: float = 0.0
    safe_rate: float | None = None
    calm_iteration: int | None = None
    """With `safe_rate`, what a new run should start from if the learning rate is the cause."""
    images: int = 0
    """How many were run one by one."""
    guilty: dict[int, list[int]] | None = None
    """The images that fail alone, by their place in the step, each with the objects that explain it."""
    files: dict[int, str | None] = field(default_factory=dict)
    """The files of those images, where the batch lists them."""

    @property
    def passes_without_them(self) -> bool:
        guilty = self.guilty or {}
        return any(guilty.values()) or 0 < len(guilty) < self.images

    @property
    def at_fault(self) -> dict[int, list[int]]:
        """`guilty`, unless that is every image of several."""
        return (self.guilty or {}) if self.passes_without_them or self.images == 1 else {}


def diagnose(rerunner: Rerunner, forwards: Sequence[Forward]) -> Diagnosis:
    """Never raises an `Exception`: what goes wrong is a remark."""
    found = Diagnosis()
    try:
        with gradients_on_the_host(rerunner.model):
            found.spoilt_weights = with_nan_or_plus_inf(rerunner.model.named_parameters())
            found.weight_norm = 0.0 if found.spoilt_weights else norm_of(rerunner.model.parameters())
            for found.forward, forward in enumerate(forwards):
                whole = _trace(rerunner, forward, found)
                if found.fails_again:
                    _narrow_down(rerunner, forward, whole, found)
                    break
    except OutOfTime:
        found.remark = "the diagnosis ran out of time here; `d2-guard replay` has no limit"
    except Exception as error:
        found.remark = f"the diagnosis itself failed here: {first_line(error)}"
    return found


def raises_on_non_finite(rerunner: Rerunner, forward: Forward) -> bool:
    """True if the forward pass raises again, and a value that is not finite comes before the exception."""
    found = Diagnosis()
    _trace(rerunner, forward, found)
    return found.raises and bool(found.fails_again)


def _trace(rerunner: Rerunner, forward: Forward, found: Diagnosis) -> Outcome:
    tracer = Tracer(rerunner.model)
    with float16_as(FLOAT16, rerunner.device) as asked:
        whole = rerunner.run(forward, tracer)
    found.in_float16 = bool(asked)
    if whole.error or "statistics" in whole.symptoms:
        tracer.fall_back_on_operations()
    found.raises = whole.error is not None
    found.fails_again = bool(whole.symptoms or (whole.error and tracer.forward)) or None
    if found.fails_again:
        found.remark, found.origin = "", tracer.origin(whole.bad_gradients)
    elif whole.error:
        found.remark = f"the step could not be run again on this rank alone: {first_line(whole.error)}"
    elif whole.losses:
        found.fails_again = False
        found.remark = found.remark or f"{_NOT_REPRODUCED}; suspect code outside the model, or the hardware"
    else:
        found.remark = found.remark or "the model's outputs are finite, so it arises in the loss computed from them"
    return whole


def _narrow_down(rerunner: Rerunner, forward: Forward, whole: Outcome, found: Diagnosis) -> None:
    def fails(part: Forward) -> bool | None:
        """None if it fails in another way, which says nothing."""
        outcome = rerunner.run(part)
        is_alike = outcome.symptoms & whole.symptoms or (whole.error and type(outcome.error) is type(whole.error))
        return True if is_alike else None if outcome.error or outcome.symptoms else False

    if whole.bad_gradients and len(whole.losses) > 1:
        terms = [name for name in whole.losses if rerunner.run(forward, only=name).bad_gradients]
        found.loss_terms = terms if len(terms) < len(whole.losses) else []
    if found.spoilt_weights:
        return
    if found.in_float16:
        # bfloat16 has the range of float32, and needs no more memory than the step had.
        with float16_as(BFLOAT16, rerunner.device):
            found.overflows = fails(forward) is False
    find_culprits(forward, fails, found)


def find_culprits(forward: Forward, fails: Callable[[Forward], bool | None], found: Diagnosis) -> None:
    """Runs the images of a failed forward pass one by one, and then their objects, and notes in `found` which fail."""
    layout = Layout(forward)
    guilty = _guilty_images(forward, layout.images, fails)
    if guilty is None or (len(guilty) == layout.images > 1 and not layout.is_understood):
        found.remark = "the images of this batch could not be run one by one"
        return
    found.images, found.guilty = layout.images, {forward.first_image + row: [] for row in guilty}
    found.files = {forward.first_image + row: layout.file_of(row) for row in guilty}
    if len(guilty) <= MAX_EXAMPLES:
        for row in guilty:
            found.guilty[forward.first_image + row] = _guilty_objects(parts.with_images(forward, [row]), fails)


def _guilty_images(forward: Forward, images: int, fails: Callable[[Forward], bool | None]) -> list[int] | None:
    rows = range(images)
    if len(rows) <= 1:
        return list(rows) or None
    answers = [fails(parts.with_images(forward, [row])) for row in rows]
    guilty, others = [row for row in rows if answers[row]], [row for row in rows if not answers[row]]
    # An image may fail only for being alone, as one with nothing to learn from does.
    if guilty and len(others) > 1 and fails(parts.with_images(forward, others)):
        return []
    return guilty if guilty or None not in answers else None


def _guilty_objects(image: Forward, fails: Callable[[Forward], bool | None]) -> list[int]:
    """Those that fail with no other object beside them, if the image passes without them."""
    everything = list(range(parts.object_count(image)))
    if not everything or fails(parts.with_objects(image, [])):
        return []
    guilty, suspects = list[int](), [everything]
    while suspects and len(guilty) <= MAX_EXAMPLES:
        rows = suspects.pop()
        if len(rows) == 1:
            guilty += rows
        else:
            halves = (rows[len(rows) // 2 :], rows[: len(rows) // 2])
            suspects += [half for half in halves if fails(parts.with_objects(image, half))]
    others = [row for row in everything if row not in guilty]
    # With no object left, the heads that fail may simply not run: then only a faulty box convicts.
    is_proved = fails(parts.with_objects(image, others)) is False and (others or len(everything) == 1)
    return guilty if is_proved else []
