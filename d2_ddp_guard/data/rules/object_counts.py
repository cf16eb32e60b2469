"""Counts the objects in a dataset and those that detectron2 will train on, and says why the rest are lost."""

from collections.abc import Iterator, Sequence

import numpy as np

from d2_ddp_guard.core import Rule, counted, listed
from d2_ddp_guard.data import XYWHA, Fault, Mask, Requirements, Table, fault_in, file_fault, geometry

OBJECTS_DROPPED = Rule(
    "objects-dropped",
    "warning",
    cause="Faults keep objects from being trained on: a warning from 1% of them, and an error from 20%. Crowds, and "
    "filters that the config asks for, are listed but never counted. Or the training data has no object at all: an "
    "error in `d2-guard check`, and in a run whose config leaves out images without objects.",
    unguarded="At most one count in the log. The model learns the lost objects as background. With no object: "
    "`No valid data found in ...`.",
    remedy="Correct the faults that the finding lists.",
)
MOSTLY_CROWD = Rule(
    "mostly-crowd",
    "warning",
    cause="Over half the objects are flagged `iscrowd`. An error if all are.",
    unguarded="They are skipped, and with all of them: `No valid data found in ...`.",
    remedy="Set `iscrowd` to 0 on single objects, also on those whose mask is an RLE.",
)

_WARNING_SHARE, _ERROR_SHARE = 0.01, 0.2


class ObjectCounts:
    """Counts a table's objects, each under the first reason for which it is left out."""

    def __init__(self, table: Table) -> None:
        self.total = len(table) + len(table.strays)
        self.trained = ~table.no_rows()
        self.faults = {"belong to no image": len(table.strays)} if table.strays else {}
        """How many objects are lost, by reason."""
        self.meant: dict[str, int] = {}
        """The same for those that are left out on purpose."""
        self.reach_the_mapper = table.no_rows()
        if table.origin:
            self.faults |= table.origin.lost
            self.meant |= table.origin.passed_over
            self.total += sum(table.origin.lost.values()) + sum(table.origin.passed_over.values())

    def leave_out(self, rows: Mask, reason: str, *, meant: bool = False) -> None:
        if count := int((rows & self.trained).sum()):
            (self.meant if meant else self.faults)[reason] = count
            self.trained = self.trained & ~rows


def count_objects(table: Table, requirements: Requirements) -> ObjectCounts:
    """Follows detectron2's own loader and mapper, without crops."""
    counts = ObjectCounts(table)
    counts.leave_out(table.is_odd("iscrowd"), 'have an "iscrowd" that is misread')
    counts.leave_out(table.crowd, "are crowds", meant=True)
    counts.leave_out(table.unloaded, "have no valid polygon")
    if requirements.fewest_keypoints and table.keypoints_visible is not None:
        visible = np.bincount(table.image, table.keypoints_visible * ~table.unloaded, len(table.file_names))
        too_few = visible[table.image] < requirements.fewest_keypoints
        counts.leave_out(too_few, "are in images with too few keypoints", meant=True)
    counts.reach_the_mapper = counts.trained
    unreadable = table.is_odd("bbox") | (table.modes < 0) | np.isnan(table.categories)
    counts.leave_out(unreadable, "have no readable box or class")
    counts.leave_out(~_keep_an_area(table), "have a box that is empty, NaN or wholly outside the image")
    if requirements.masks and table.masks is not None:
        counts.leave_out(table.masks.is_rle & (geometry.sides(table.masks.extents)[:, 0] == 0), "have an empty mask")
    return counts


def _keep_an_area(table: Table) -> Mask:
    """Marks the boxes that detectron2 keeps.

    detectron2 flips an inverted box, clips it to the image, and drops it if nothing is left.
    """
    starts, ends = table.corners[:, :2] - (table.kind == "voc"), table.corners[:, 2:]  # VOC counts pixels from 1
    limits = np.nan_to_num(table.object_sizes, nan=np.inf)
    with np.errstate(invalid="ignore"):
        sides = np.abs(ends.clip(0, limits) - starts.clip(0, limits))
    rotated_and_sound = (table.modes == XYWHA) & (table.boxes[:, 2] > 0) & (table.boxes[:, 3] > 0)
    return np.asarray(geometry.across(np.logical_and, sides > 1e-5) | rotated_and_sound)


def check_lost_objects(table: Table, counts: ObjectCounts) -> Iterator[Fault]:
    lost = sum(counts.faults.values())
    share = lost / max(counts.total - sum(counts.meant.values()), 1)
    if share < _WARNING_SHARE:
        return
    evidence = [f"{count:,} {reason}" for reason, count in counts.faults.items()]
    evidence += [f"{count:,} {reason}, which is no fault" for reason, count in counts.meant.items()]
    trained = f"will train on {counts.trained.sum():,} of the {counts.total:,} objects in {table.name}"
    message = f"{table.terms.framework} {trained}: {share:.0%} are lost to faults"
    fix = "correct the lost objects, or the model learns them as background"
    # A custom mapper can save only the objects that reach it.
    mendable = counts.reach_the_mapper & ~counts.trained
    rows, severity = mendable if mendable.sum() > lost / 2 else None, "error" if share >= _ERROR_SHARE else "warning"
    yield file_fault(table, OBJECTS_DROPPED, message, rows, severity=severity, count=lost, evidence=evidence, fix=fix)


def check_any_objects(tables: Sequence[Table], requirements: Requirements) -> Iterator[Fault]:
    """Reports training data with no object at all. One set of backgrounds among others is ordinary, and passes."""
    tables = tables[:1] if tables and tables[0].split else tables  # the other splits are scored
    if not tables or not all(map(_is_bare, tables)):
        return
    images, is_refused = sum(len(table.file_names) for table in tables), requirements.skips_empty_images
    fate = f"{requirements.terms.framework} refuses to train" if is_refused else "a detector would learn nothing"
    message = f"there is no object in the {counted(images, 'image')} of {listed([t.name for t in tables])}, so {fate}"
    fix = "use the labelled split, or export it again with its annotations; if you converted it, see what was skipped"
    shown, severity = (
        range(len(tables[0].file_names)),
        "error" if is_refused or requirements.needs_objects else "warning",
    )
    yield file_fault(tables[0], OBJECTS_DROPPED, message, images=shown, severity=severity, fix=fix)


def _is_bare(table: Table) -> bool:
    has_other_labels = not table.lists_objects or table.label_files or table.panoptic
    return not (len(table) or table.strays or (table.origin and table.origin.lost) or has_other_labels)


def check_crowds(table: Table) -> Iterator[Fault]:
    rows = table.crowd & ~table.is_odd("iscrowd")
    if 2 * rows.sum() > len(table):
        severity = "error" if rows.all() else "warning"
        fix = 'set "iscrowd" to 0 on single objects, also on those whose mask is an RLE'
        yield fault_in(table, rows, MOSTLY_CROWD, '"iscrowd" set, so detectron2 skips them', severity=severity, fix=fix)
