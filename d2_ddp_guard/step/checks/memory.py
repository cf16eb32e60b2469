"""Records the image sizes and memory use of successful steps, to explain a step that runs out of memory."""

from collections import deque
from collections.abc import Sequence

import torch

from d2_ddp_guard.distributed.collectives.crash_record import memory_in_use
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.rules import memory as rules
from d2_ddp_guard.step.state import StepState

_MOST_IMAGES = 256


class MemoryCheck(Check):
    """Explains an out-of-memory exception by comparing the failed step with the earlier ones."""

    label = "the use of memory"

    def __init__(self) -> None:
        self._recent: deque[rules.Image] = deque(maxlen=_MOST_IMAGES)
        self._latest: list[rules.Image] = []
        self._most_objects = self._most_pixels = self._next_measured = 0
        self._held: list[tuple[int | None, int]] = []

    def begin_step(self, step: StepState) -> None:
        """Records the previous step's images, and samples the memory in use at growing intervals.

        Querying the allocator takes as long as a whole check, so it is not done in every step.
        """
        for image in self._latest:
            self._most_objects = max(self._most_objects, image.objects)
            self._most_pixels = max(self._most_pixels, image.pixels)
        self._recent += self._latest
        self._latest = []
        if step.number >= self._next_measured:
            self._next_measured = step.number + 1 + step.number // 4
            self._held.append((step.iteration, _in_use(step.run.model.device)))

    def probe(self, step: StepState) -> None:
        self._latest = list(map(_measured, step.truths))

    def explain(self, step: StepState, error: BaseException, files: Sequence[str]) -> Findings:
        if not rules.is_out_of_memory(error):
            return None
        past, terms = (
            rules.Past(self._recent, self._most_objects, self._most_pixels, self._held),
            step.run.adapter.terms,
        )
        is_evaluating = not step.run.model.module.training and (step.updated or not step.forwards)
        if is_evaluating or not step.number:
            return [rules.outside_training(error, past, terms, is_evaluating=is_evaluating)]
        if files or "DataLoader worker" in str(error):
            return [rules.in_loading(error, files, past)]
        names = [
            each if any(value is not None for value in each.values()) else {"image_in_batch": at}
            for at, each in enumerate(step.images)
        ]
        return [rules.in_a_step(error, list(map(_measured, step.truths)), names, past, terms)]


def _measured(truth: GroundTruth) -> rules.Image:
    shape = getattr(truth.image, "shape", ())
    height, width = shape[-2:] if len(shape) > 1 else (0, 0) if truth.image_size is None else truth.image_size
    return rules.Image(int(height), int(width), len(truth.boxes))


def _in_use(device: torch.device) -> int:
    """Returns the bytes allocated on a GPU, or else those that the process holds. Returns 0 if that is unknown."""
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else memory_in_use()
