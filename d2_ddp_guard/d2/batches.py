"""Screens each batch on its way into the model."""

import math
from collections.abc import Mapping
from typing import Any

from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.d2 import samples
from d2_ddp_guard.d2.mapper import REMARKS_KEY, Remarks
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.step.guard import Guard
from d2_ddp_guard.step.triage import Triage


class BatchScreen:
    def __init__(self, guard: Guard, head: Head | None, *, familiar: bool) -> None:
        """A model that is not `familiar` may well bear an empty box."""
        self._guard, self._head, self._familiar = guard, head, familiar
        self._triage = Triage(guard)
        self._spare: Any = None

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """A forward pre-hook: the model's new arguments, or None to leave them as they are."""
        batch = arguments[0] if arguments else None
        if not isinstance(batch, (list, tuple)) or not all(isinstance(sample, Mapping) for sample in batch):
            why = "the model's input is not a list of dicts"
            self._guard.job.report([not_checked("ground truth", why)], on_every_rank=True)
            return None
        self._guard.images += [{key: sample.get(key) for key in ("file_name", "image_id")} for sample in batch]
        self._guard.pixels += sum(math.prod(getattr(sample.get("image"), "shape", (0,))[-2:]) for sample in batch)
        screened = [self._screen(sample) for sample in batch]
        sound = [new for new, _ in screened if _object_count(new)]
        self._spare = dict(sound[-1]) if sound else self._spare
        if all(new is old for (new, _), old in zip(screened, batch, strict=True)):
            return None
        # An image that lost all its objects would train them as background, and crashes some heads.
        return ([dict(self._spare) if emptied and self._spare else new for new, emptied in screened], *arguments[1:])

    def _screen(self, sample: Mapping[str, Any]) -> tuple[Any, bool]:
        """The sample to train on, and whether the guard took its last object."""
        remarks = Remarks()
        if REMARKS_KEY in sample:
            sample = dict(sample)
            remarks = sample.pop(REMARKS_KEY)
        faults, count = samples.check_sample(sample, self._head), _object_count(sample)
        unsafe = self._triage.judge(faults, count, familiar=self._familiar, kept=remarks.kept, dropped=remarks.dropped)
        if unsafe:
            sample = samples.without_objects(sample, unsafe)
        return sample, bool(unsafe or remarks.dropped) and not _object_count(sample)


def _object_count(sample: Any) -> int:
    instances = samples.instances_in(sample)
    return 0 if instances is None else len(instances)
