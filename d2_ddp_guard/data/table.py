"""Defines the columns of annotations that every reader produces and every check consumes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from typing import Any, Literal

import numpy as np

from d2_ddp_guard.core import MAX_EXAMPLES, YACS, Vocabulary, command
from d2_ddp_guard.data import geometry
from d2_ddp_guard.data.geometry import Floats, Ints, Mask
from d2_ddp_guard.data.origin import Origin

Kind = Literal["records", "sample", "coco", "lvis", "panoptic", "voc"]
_LONGEST_LABEL = 60


class _Missing:
    def __repr__(self) -> str:
        return "missing"

    def __reduce__(self) -> str:
        return "MISSING"  # it is told by its identity, also after coming from a worker


MISSING = _Missing()


class MaskKind(IntEnum):
    """Names the form in which an object's segmentation is stored."""

    NONE = 0
    """Absent, null or empty."""
    POLYGONS = 1
    RLE = 2
    UNCOMPRESSED_RLE = 3
    FLAT = 4
    """One polygon without the list around it."""
    ODD = 5
    DAMAGED_RLE = 6
    """It has "size" and "counts", but they cannot be decoded."""


@dataclass
class Masks:
    """Summarises the segmentations, with one row for each object."""

    kind: Ints
    good_parts: Ints
    bad_parts: Ints
    """Polygons with an odd count of numbers, or under three points."""
    first_part: Ints
    """How many numbers the first polygon has."""
    not_finite: Mask
    extents: Floats
    """XYXY; NaN where there is none."""
    rle_shapes: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    """By row: width, height and the sum of the runs."""

    @property
    def is_rle(self) -> Mask:
        return np.isin(self.kind, [MaskKind.RLE, MaskKind.UNCOMPRESSED_RLE])

    @classmethod
    def none(cls, count: int) -> "Masks":
        counts: Any = np.zeros((4, count), dtype=np.int32)
        kind, good, bad, first = counts
        return cls(kind, good, bad, first, np.zeros(count, dtype=bool), np.full((count, 4), np.nan))


@dataclass
class PanopticLabels:
    """Lists the panoptic label files and their segments, with one row for each image."""

    files: Sequence[Any]
    segment_ids: Sequence[Sequence[Any]]
    """Under "segments_info", of things and stuff."""
    folder: str = ""
    """That the names are relative to."""


@dataclass(kw_only=True)
class Table:
    """Holds one dataset, record or mapped sample. Columns that a source does not have are None."""

    name: str
    """How messages call it: '"parts_train"', 'a record'."""
    kind: Kind = "records"
    terms: Vocabulary = YACS
    path: str | None = None
    image_folder: str | None = None
    encoding: str = "utf-8"
    origin: Origin | None = None
    """For a labelling tool's export."""
    split: str = ""
    """Its name among the splits of one dataset that are checked together."""
    repaired_with: Sequence[str] = ()
    """The folder and the flags with which `d2-guard fix` repairs all splits alike, if this file is one of several."""
    class_names: Sequence[Any] | None = None
    has_unused_parent: bool = False
    """Category 0 is the parent of the others and has no objects, as in Roboflow's COCO files."""
    misspelt_keys: Mapping[str, str] = field(default_factory=dict)
    """For a key that a COCO file lacks, how the file spells it."""
    declared_ids: Sequence[Any] | None = None
    """The ids under "categories" in a COCO file."""
    class_ids: Sequence[Any] | None = None
    """The same, one for each class, in the order in which detectron2 numbers them."""
    keypoint_names: Sequence[Any] | None = None
    keypoint_flip_map: Any = None

    # One row per image. An unknown size is NaN.
    file_names: Sequence[Any]
    image_ids: Sequence[Any]
    sizes: Floats
    """Width and height."""
    label_files: Sequence[Any] | None = None
    """Of semantic segmentation."""
    panoptic: PanopticLabels | None = None
    lists_objects: bool = True
    """False for records with no "annotations" key, whose ground truth is of another kind."""

    # One row per object. What is absent or not a number is NaN.
    image: Ints
    position: Ints
    """The object's index among the annotations of its record."""
    boxes: Floats
    """The first four numbers, as stored."""
    modes: Ints
    categories: Floats
    crowd: Mask
    annotation_ids: Sequence[Any] | None = None
    areas: Floats | None = None
    ignored_modes: Ints | None = None
    """`bbox_mode` keys of a COCO file, which detectron2's loader does not read."""
    masks: Masks | None = None
    keypoint_numbers: Ints | None = None
    """0 without keypoints, and -1 if they are not a list of finite numbers."""
    keypoints_visible: Ints | None = None
    keypoints_in_pixels: Ints | None = None
    """The visible ones with a coordinate that is too large to be a fraction."""
    absent: Mapping[str, Mask] = field(default_factory=dict)
    """By name, the fields that only evaluation needs, and the objects that lack them."""

    # What did not fit its column: by field name and row, the value as it is stored.
    odd: dict[str, dict[int, Any]] = field(default_factory=dict)
    odd_images: dict[str, dict[int, Any]] = field(default_factory=dict)
    strays: Sequence[tuple[Any, Any]] = ()
    """The id and the image id of each annotation that belongs to no image."""

    def __len__(self) -> int:
        return len(self.image)

    @property
    def mapped(self) -> bool:
        """True for a mapper's output, which goes to the model with no more clipping or filtering."""
        return self.kind == "sample"

    @property
    def is_coco(self) -> bool:
        return self.kind in ("coco", "lvis")

    def set_vocabulary(self, terms: Vocabulary) -> None:
        """Findings then use a framework's `terms`, and for what is in an export's files, those of its format."""
        if origin := self.origin:
            terms = replace(terms, class_list=origin.class_list, fixes={**terms.fixes, **origin.fixes(terms)})
        self.terms = terms

    def advice(self, by_hand: str, *flags: str, is_mended: bool = True) -> str:
        """Returns what to do about a kind of fault that `d2-guard fix` repairs. `is_mended` says if it would here."""
        if not is_mended or not self.is_coco or not self.path:
            return by_hand
        if self.repaired_with:  # the copies go beside the folder, which would otherwise hold each split twice
            path, *reading = self.repaired_with
            folder = os.path.normpath(path)
            folder = os.path.abspath(folder) if os.path.basename(folder) in (os.curdir, os.pardir) else folder
            output = f"{folder}.fixed{os.sep}"
        else:
            path, reading = self.path, ["--images", self.image_folder] if self.image_folder else []
            output = f"{os.path.splitext(path)[0]}.fixed.json"
        return f"{by_hand}; or run: {command('fix', path, '-o', output, *reading, *flags)}"

    def spelling_of(self, key: str) -> list[str]:
        """Returns, as a finding's evidence, how the file spells a key that it lacks."""
        stored = self.misspelt_keys.get(key)
        return [f'the file has "{stored}" where COCO has "{key}"'] if stored else []

    @cached_property
    def object_sizes(self) -> Floats:
        """Returns the width and height of each object's image."""
        return self.sizes.T.take(self.image, axis=1).T  # laid out as a large file's boxes are

    def correct_sizes(self, sizes: Mapping[int, tuple[int, int]]) -> None:
        if sizes:
            self.sizes[list(sizes)] = list(sizes.values())
            vars(self).pop("object_sizes", None)

    @cached_property
    def corners(self) -> Floats:
        """Returns XYXY under each box's declared mode, or NaN without one. A rotated box is taken unrotated."""
        return geometry.corners(self.boxes, self.modes)

    @cached_property
    def unloaded(self) -> Mask:
        """Marks the objects that the COCO loader leaves out, because none of their polygons is valid."""
        if not self.is_coco or self.masks is None:
            return self.no_rows()
        return np.asarray((self.masks.kind == MaskKind.POLYGONS) & (self.masks.good_parts == 0))

    @cached_property
    def candidates(self) -> Mask:
        """Marks the objects whose box and class a mapper will read."""
        return ~self.crowd & ~self.unloaded

    def no_rows(self) -> Mask:
        return np.zeros(len(self), dtype=bool)

    def rows_at(self, indices: Sequence[int] | Ints) -> Mask:
        rows = self.no_rows()
        rows[indices] = True
        return rows

    def is_odd(self, column: str) -> Mask:
        return self.rows_at(list(self.odd.get(column, ())))

    def examples(self, rows: Mask, *, of: str = "bbox") -> list[dict[str, Any]]:
        """Returns the first few `rows`, with their field `of`, as a finding's examples."""
        return [self._example(row, of) for row in np.flatnonzero(rows)[:MAX_EXAMPLES].tolist()]

    def image_example(self, image: int, **facts: Any) -> dict[str, Any]:
        example = {"file_name": self.file_names[image], "image_id": self.image_ids[image], **facts}
        if self.origin:  # its ids are ours
            example |= {"image_id": None, "labelled in": self.origin.files[image]}
        return {key: None if value is MISSING else value for key, value in example.items()}

    def _example(self, row: int, column: str) -> dict[str, Any]:
        image = self.image[row]
        if self.origin:
            return self.origin.place_of(row, image, self.file_names[image]) | self._drawn(row, column)
        identity = None if self.annotation_ids is None else self.annotation_ids[row]
        example = self.image_example(image, annotation_id=identity, object=self.position[row])
        key = self.terms.class_key if column == "category_id" else column
        if row in self.odd.get(column, ()):
            example[key] = repr(self.odd[column][row])[:80]
        elif column == "category_id" and self.class_ids is not None:
            index = int(self.categories[row])
            example |= {key: self.class_ids[index], self.terms.class_index: index}
        elif column == "category_id":
            example[key] = _tidy(self.categories[row])
        elif column == "bbox":
            example[column] = [_tidy(number) for number in self.boxes[row]]
            if np.isfinite(self.sizes[image]).all():
                example["image_size"] = [_tidy(number) for number in self.sizes[image]]
        return example

    def _drawn(self, row: int, column: str) -> dict[str, Any]:
        """Returns the class and the corners of an export's object, whose stored numbers may be fractions or centres."""
        names, label = self.class_names or (), int(self.categories[row])
        facts: dict[str, Any] = {"class": names[label] if label < len(names) else f"class {label}"}
        if column == "bbox":
            facts["corners"] = [_tidy(round(number, 2)) for number in self.corners[row]]
            if np.isfinite(size := self.sizes[self.image[row]]).all():
                facts["image_size"] = [_tidy(number) for number in size]
        return facts


def class_label(names: Sequence[Any] | None, category: float) -> str:
    if not np.isfinite(category):
        return "no class"
    if names is not None and float(category).is_integer() and 0 <= category < len(names):
        name = str(names[int(category)])
        return name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…"
    return f"class {category:.10g}"


def _tidy(number: float) -> float:
    return int(number) if abs(number) < 1e15 and float(number).is_integer() else float(f"{number:.7g}")
