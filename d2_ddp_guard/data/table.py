"""Annotations as columns: what every reader produces and every check consumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from d2_ddp_guard.core.finding import MAX_EXAMPLES

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# The values of detectron2's BoxMode that it can convert, and two of our own.
XYXY, XYWH, XYWHA = 0, 1, 4
MODE_MISSING, MODE_INVALID = -1, -2
MODE_NAMES = {XYXY: "XYXY", XYWH: "XYWH", XYWHA: "XYWHA"}


@dataclass(kw_only=True)
class Table:
    """One dataset, record or batch. Crowd objects, which detectron2 never trains on, have no row."""

    name: str
    """How messages call it: '"parts_train"', 'the batch'."""
    mapped: bool = False
    """True for a mapper's output, which goes to the model with no more clipping or filtering."""
    crowds: int = 0
    json_file: str | None = None
    class_names: Sequence[Any] | None = None
    declared_ids: Sequence[Any] | None = None
    """The ids under "categories", when the table was read from a COCO file."""

    # One row per image. An unknown size is NaN.
    file_names: Sequence[Any]
    image_ids: Sequence[Any]
    sizes: Floats
    """Width and height."""

    # One row per object. What is absent or not a number is NaN.
    image: Ints
    position: Ints
    """The object's index among the annotations of its image."""
    boxes: Floats
    """The first four numbers, as stored."""
    modes: Ints
    categories: Floats
    annotation_ids: Sequence[Any] | None = None
    areas: Floats | None = None
    ignored_modes: Ints | None = None
    """`bbox_mode` keys of a COCO file, which detectron2's loader does not read."""

    # Sparse, by object row.
    mask_extents: dict[int, Sequence[float]] = field(default_factory=dict)
    """XYXY extents of a sample of the masks."""
    odd: dict[str, dict[int, Any]] = field(default_factory=dict)
    """By field name, the stored values that did not fit their column."""

    def __len__(self) -> int:
        return len(self.image)

    @cached_property
    def object_sizes(self) -> Floats:
        """The width and height of each object's image."""
        return self.sizes[self.image]

    def is_odd(self, column: str) -> Mask:
        odd = np.zeros(len(self), dtype=bool)
        odd[list(self.odd.get(column, ()))] = True
        return odd

    def examples(self, rows: Mask, *, of: str = "bbox") -> list[dict[str, Any]]:
        """The first few `rows`, with their field `of`, as a finding's examples."""
        return [self._example(row, of) for row in np.flatnonzero(rows)[:MAX_EXAMPLES].tolist()]

    def _example(self, row: int, column: str) -> dict[str, Any]:
        image = self.image[row]
        example = {
            "file_name": self.file_names[image],
            "image_id": self.image_ids[image],
            "annotation_id": None if self.annotation_ids is None else self.annotation_ids[row],
            "object": self.position[row],
        }
        if row in self.odd.get(column, ()):
            example[column] = repr(self.odd[column][row])[:80]
        elif column == "category_id":
            example[column] = _tidy(self.categories[row])
        elif column == "bbox":
            example[column] = [_tidy(number) for number in self.boxes[row]]
            if np.isfinite(self.sizes[image]).all():
                example["image_size"] = [_tidy(number) for number in self.sizes[image]]
        return example


def _tidy(number: float) -> float:
    return int(number) if float(number).is_integer() else float(f"{number:.7g}")
