"""The objects in a dataset, those that detectron2 will train on, and why the rest are lost."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.data import geometry
from d2_ddp_guard.data.fault import Fault, fault_in
from d2_ddp_guard.data.geometry import XYWHA, Mask
from d2_ddp_guard.data.requirements import Requirements
from d2_ddp_guard.data.table import MaskKind, Table

OBJECTS_DROPPED = Rule(
    "objects-dropped",
    "warning",
    cause="Faults keep objects from being trained on: a warning from 1% of them, and an error from 20%. Crowds, and "
    "filters that the config asks for, are listed but never counted.",
    unguarded="At most one count in the log. The model learns the lost objects as background.",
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


@dataclass(frozen=True)
class ObjectCounts:
    total: int
    trained: Mask
    faults: dict[str, int]
    """How many objects are lost, by reason."""
    meant: dict[str, int]
    """The same for those that are left out on purpose."""
    lost_in_mapper: Mask


def count_objects(table: Table, requirements: Requirements) -> ObjectCounts:
    """Follows detectron2's own loader and mapper, without crops. Each object counts under its first reason."""
    left = ~table.no_rows()

    def take(rows: Mask) -> int:
        nonlocal left
        count, left = int((rows & left).sum()), left & ~rows
        return count

    faults, meant = {"belong to no image": len(table.strays)}, {}
    faults['have an "iscrowd" that is misread'] = take(table.is_odd("iscrowd"))
    meant["are crowds"] = take(table.crowd)
    faults["have no valid polygon"] = take(table.unloaded)
    if requirements.fewest_keypoints and table.keypoints_visible is not None:
        visible = np.bincount(table.image, table.keypoints_visible * ~table.unloaded, len(table.file_names))
        meant["are in images with too few keypoints"] = take(visible[table.image] < requirements.fewest_keypoints)
    reach_the_mapper = left
    faults["have no readable box or class"] = take(
        table.is_odd("bbox") | (table.modes < 0) | np.isnan(table.categories)
    )
    faults["have a box that is empty, NaN or wholly outside the image"] = take(~_keep_an_area(table))
    if requirements.masks and table.masks is not None:
        is_rle = (table.masks.kind == MaskKind.RLE) | (table.masks.kind == MaskKind.UNCOMPRESSED_RLE)
        faults["have an empty mask"] = take(is_rle & (geometry.sides(table.masks.extents)[:, 0] == 0))
    return ObjectCounts(
        len(table) + len(table.strays), left, _non_zero(faults), _non_zero(meant), reach_the_mapper & ~left
    )


def _non_zero(counts: dict[str, int]) -> dict[str, int]:
    return {reason: count for reason, count in counts.items() if count}


def _keep_an_area(table: Table) -> Mask:
    """detectron2 flips an inverted box, clips it to the image, and drops it if nothing is left."""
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
    finding = OBJECTS_DROPPED.finding(
        f"{table.terms.framework} will train on {counts.trained.sum():,} of the {counts.total:,} objects in "
        f"{table.name}: {share:.0%} are lost to faults",
        severity="error" if share >= _ERROR_SHARE else "warning",
        count=lost,
        evidence=evidence,
        fix="correct the faults behind these counts: objects that are lost are learned as background",
    )
    # A custom mapper can save only the objects that reach it.
    mendable = counts.lost_in_mapper.sum() > lost / 2
    yield Fault(finding, counts.lost_in_mapper, table) if mendable else Fault.of_file(table, finding)


def check_crowds(table: Table) -> Iterator[Fault]:
    rows = table.crowd & ~table.is_odd("iscrowd")
    if 2 * rows.sum() > len(table):
        severity = "error" if rows.all() else "warning"
        fix = 'set "iscrowd" to 0 on single objects, also on those whose mask is an RLE'
        yield fault_in(table, rows, MOSTLY_CROWD, '"iscrowd" set, so detectron2 skips them', severity=severity, fix=fix)
