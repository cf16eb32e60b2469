"""One image cannot show the format of its boxes, so the first ones are judged together."""

from collections.abc import Sequence
from dataclasses import replace

from d2_ddp_guard.data.table import Table
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.samples import table_of

_MOST_IMAGES = 128


class Pool:
    def __init__(self) -> None:
        self._truths: list[GroundTruth] | None = []

    def add(self, truths: Sequence[GroundTruth]) -> Table | None:
        """All so far that have a format to judge. None if there are none, or the pool is closed."""
        if self._truths is None:
            return None
        # As stored: one more pixel would hide the sides of a box in another format.
        self._truths += [
            replace(each, image=None, box_format=each.box_format.removesuffix("_inclusive")) for each in truths
        ]
        pooled = [each for each in self._truths if each.box_format in ("xyxy", "xywh")]
        if len(self._truths) >= _MOST_IMAGES:
            self.close()
        return table_of(pooled, "the first batches", "records") if pooled else None

    def close(self) -> None:
        self._truths = None
