"""Checks polygons and RLE masks, and how they agree with their boxes and with the config."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from d2_ddp_guard.core import MAX_EXAMPLES, Rule, counted
from d2_ddp_guard.data import (
    XYWHA,
    Fault,
    Floats,
    Mask,
    MaskKind,
    Masks,
    Requirements,
    Table,
    fault_in,
    faults_in,
    geometry,
)
from d2_ddp_guard.data.rules.sources import FIELD_INVALID

POLYGON_INVALID = Rule(
    "polygon-invalid",
    "warning",
    cause="A polygon has under three points, an odd count of numbers, or NaN. Or it lists every pixel of its object, "
    "not the outline. It is an error if training would crash, as it does on a flat list of numbers.",
    unguarded="`Filtered out N instances without valid segmentation`: the whole object is dropped, even for box-only "
    "training. A flat list gives `object of type 'float' has no len()` or `cannot reshape array`.",
    remedy="Write `[[x0, y0, x1, y1, x2, y2, ...]]`. `d2-guard fix` wraps flat lists and removes bad polygons.",
)
MASKS_MISSING = Rule(
    "masks-missing",
    "error",
    cause="The model trains a mask head (`MODEL.MASK_ON` in detectron2), but some or all objects have no mask.",
    unguarded="`Cannot find field 'gt_masks' in the given Instances!`, or `KeyError: 'segmentation'`.",
    remedy="Set `MODEL.MASK_ON False`, or give every object a mask.",
)
MASK_FORMAT_MISMATCH = Rule(
    "mask-format-mismatch",
    "error",
    cause="Objects have RLE masks under `INPUT.MASK_FORMAT polygon`, or hand-built records hold uncompressed RLE.",
    unguarded="`Failed to use mask_format=='polygon' from the given annotations!`, or `Expected bytes, got list`.",
    remedy="Set `INPUT.MASK_FORMAT bitmask`. Compress RLE with `pycocotools.mask.frPyObjects`.",
)
MASK_SIZE_MISMATCH = Rule(
    "mask-size-mismatch",
    "error",
    cause="An RLE or a label image has another size than its image, or an RLE's runs do not add up to its size.",
    unguarded="An `AssertionError` with no text in `apply_image`, or `Invalid RLE mask representation`.",
    remedy="Encode the mask at the size of its image. An RLE's `size` is `[height, width]`.",
)
BOX_MASK_DISAGREE = Rule(
    "box-mask-disagree",
    "warning",
    cause="A box is far from the extent of its own mask. It is an error if the boxes are clearly wrong in their "
    "declared format, and no other box format makes them fit their masks.",
    unguarded="No error. The box head and the mask head learn different places for the object.",
    remedy="Look at these objects, and recompute the box from the mask if the mask is right.",
)

# People draw boxes loosely, so one that holds its mask must be much too large. One that misses it need not be far.
_LOOSE_IOU, _LOOSE_PIXELS, _MISSED_PIXELS = 0.25, 45, 10


def check_masks(table: Table, requirements: Requirements, *, sound_boxes: Mask) -> Iterator[Fault]:
    if (masks := table.masks) is None:
        return
    yield from check_flat_polygons(table, requirements.masks)
    yield from _bad_polygons(table, masks, requirements.masks)
    if requirements.masks is not False:
        yield from _unusable(table, masks, requirements)
    yield from _disagreeing(table, masks, sound_boxes)


def check_flat_polygons(table: Table, trains_masks: bool | None) -> list[Fault]:
    # The COCO loader reads every polygon. In records, only a mapper that makes masks does.
    if table.masks is None or (trains_masks is False and not table.is_coco):
        return []
    rows = (table.masks.kind == MaskKind.FLAT) & (table.candidates | table.is_coco)
    what = 'a "segmentation" that is a flat list of numbers'
    fix = table.advice("put a second pair of brackets around each: [[x0, y0, ...]]")
    severity = "error" if table.is_coco or trains_masks else "warning"
    faults = faults_in(table, rows, POLYGON_INVALID, what, of="", severity=severity, fix=fix)
    return [fault.before_the_mapper() if table.is_coco else fault for fault in faults]


def _bad_polygons(table: Table, masks: Masks, trains_masks: bool | None) -> list[Fault]:
    rows = ~table.crowd & (masks.bad_parts > 0) & (table.is_coco or trains_masks is not False)
    if trains_masks is not False:
        rows |= ~table.crowd & masks.not_finite & (masks.kind != MaskKind.ODD)
    lost = int((rows & table.unloaded).sum())
    what = "a polygon with under three points, an odd count of numbers, or NaN"
    severity = "error" if not table.is_coco and trains_masks and masks.bad_parts[rows].any() else "warning"
    evidence = [f"detectron2 drops {counted(lost, 'object')} with no valid polygon, box and all"] if lost else []
    fix = table.advice('correct or remove these polygons; for boxes alone, "segmentation" may be []')
    if lost and trains_masks:  # the repair would leave them with no mask, which stops the next run
        fix = "correct these polygons, or remove the objects that have no other"
    return faults_in(table, rows, POLYGON_INVALID, what, of="", severity=severity, evidence=evidence, fix=fix)


def _unusable(table: Table, masks: Masks, requirements: Requirements) -> Iterator[Fault]:
    terms, kind = table.terms, np.where(table.candidates, masks.kind, -1)
    if (rows := kind == MaskKind.ODD).any() and (table.is_coco or requirements.masks):
        what = 'a "segmentation" that is neither polygons of numbers nor an RLE'
        are_lists = bool((masks.good_parts + masks.bad_parts)[rows].any())
        fix = table.advice('write [[x0, y0, ...]], or {"size": [height, width], "counts": ...}', is_mended=are_lists)
        yield fault_in(table, rows, FIELD_INVALID, what, of="", fix=fix)
    if (rows := kind == MaskKind.DAMAGED_RLE).any() and (table.is_coco or requirements.masks):
        what = 'an RLE whose "size" or "counts" cannot be decoded'
        fix = 'encode these masks again; a search and replace in the file, as of backslashes, damages "counts"'
        yield fault_in(table, rows, FIELD_INVALID, what, of="", fix=fix)
    if requirements.masks and (rows := kind == MaskKind.NONE).any():
        some = "" if rows.sum() == table.candidates.sum() else ", or give these objects masks or remove them"
        fix = f"set {terms.masks_off} to train on boxes alone{some}"
        yield fault_in(table, rows, MASKS_MISSING, f"no mask, but {terms.masks_are_on}", of="", fix=fix)
    is_rle = table.candidates & masks.is_rle
    if requirements.masks and requirements.mask_format == "polygon" and is_rle.any():
        what = f"a run-length (RLE) mask, but {terms.mask_format} is polygon"
        yield fault_in(table, is_rle, MASK_FORMAT_MISMATCH, what, of="", fix=f"set {terms.mask_format} to bitmask")
    if not table.is_coco and (rows := kind == MaskKind.UNCOMPRESSED_RLE).any():
        what = "an uncompressed RLE, which only the COCO loader converts"
        fix = "in your dataset function, compress it: pycocotools.mask.frPyObjects(rle, *rle['size'])"
        yield fault_in(table, rows, MASK_FORMAT_MISMATCH, what, of="", fix=fix)
    if is_rle.any():
        yield from _wrong_sizes(table, masks, is_rle)


def _wrong_sizes(table: Table, masks: Masks, is_rle: Mask) -> list[Fault]:
    shapes = np.array([masks.rle_shapes[row] for row in np.flatnonzero(is_rle).tolist()], dtype=np.float64)
    sizes = table.object_sizes[is_rle]
    wrong = ((shapes[:, :2] != sizes) & np.isfinite(sizes)).any(axis=1) | (shapes[:, :2].prod(axis=1) != shapes[:, 2])
    rows = table.rows_at(np.flatnonzero(is_rle)[wrong])
    examples = table.examples(rows, of="")
    for example, (width, height, total), size in zip(examples, shapes[wrong], sizes[wrong], strict=False):
        runs = "" if total == width * height else f" with runs that add up to {total:.0f}"
        example["RLE of"] = f"{width:g}x{height:g}{runs}"
        example["image of"] = f"{size[0]:g}x{size[1]:g}"
    what = "an RLE that does not have the size of its image"
    fix = 'encode each mask at the size of its image; "size" is [height, width], and the runs add up to their product'
    return faults_in(table, rows, MASK_SIZE_MISMATCH, what, examples=examples, fix=fix)


def _disagreeing(table: Table, masks: Masks, sound_boxes: Mask) -> Iterator[Fault]:
    rows = sound_boxes & (table.modes != XYWHA) & far_from_masks(table.corners, masks.extents, table.object_sizes)
    if rows.any():
        distance = np.abs(table.corners[rows] - masks.extents[rows]).max()
        yield unlike_their_masks(table, rows, [f"an edge is off by up to {distance:.0f} px"])


def far_from_masks(xyxy: Floats, extents: Floats, image_sizes: Floats) -> Mask:
    with np.errstate(invalid="ignore", over="ignore"):
        distance = reduce(np.maximum, (np.abs(xyxy[:, edge] - extents[:, edge]) for edge in range(4)))
        far = distance > _MISSED_PIXELS
        # A polygon may leave the image that its box was clipped to.
        limits = np.tile(np.nan_to_num(image_sizes[far], nan=np.inf), 2)
        boxes, extents = xyxy[far].clip(0, limits), extents[far].clip(0, limits)
        missed = geometry.shared_area(boxes, extents) < 0.5 * geometry.sides(extents).prod(axis=1)
        far[far] = missed | ((geometry.paired_iou(boxes, extents) < _LOOSE_IOU) & (distance[far] > _LOOSE_PIXELS))
    return far


def unlike_their_masks(table: Table, rows: Mask, evidence: Sequence[str], **details: Any) -> Fault:
    assert table.masks is not None
    shown = zip(table.examples(rows), table.masks.extents[rows][:MAX_EXAMPLES].round(1), strict=False)
    details["examples"] = [{**example, "the mask spans (XYXY)": extent} for example, extent in shown]
    fix = "look at these objects; where the mask is right, make the box from its smallest and largest x and y"
    what = "a box that is far from its mask"
    return fault_in(table, rows, BOX_MASK_DISAGREE, what, evidence=evidence, fix=fix, **details)
