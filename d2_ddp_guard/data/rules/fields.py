"""Ids and other fields on which detectron2's loader crashes, or which it misreads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import MAX_EXAMPLES
from d2_ddp_guard.core.words import counted, listed
from d2_ddp_guard.data.fault import Fault, fault_in
from d2_ddp_guard.data.rules.sources import DATASET_UNREADABLE
from d2_ddp_guard.data.table import MISSING, Table

FIELD_INVALID = Rule(
    "field-invalid",
    "error",
    cause='A needed field is missing or has a type that breaks: `"iscrowd": "0"`, an empty or five-number box, '
    "numbers as text, no `id`, a non-zero `ignore`.",
    unguarded="`KeyError: 'bbox'`, `cannot reshape array`, `contains empty 'bbox' value`, or the object is misread.",
    remedy="Give the field the type that COCO specifies. `d2-guard fix` repairs ids and numbers stored as text.",
)
ID_DUPLICATE = Rule(
    "id-duplicate",
    "error",
    cause="A COCO file repeats an annotation id or an image id, as files merged by hand do.",
    unguarded="`Annotation ids in '...' are not unique!`. Images with one id collapse into one, with all their "
    "objects.",
    remedy="Give each its own id. `d2-guard fix` renumbers annotations.",
)
ID_DANGLING = Rule(
    "id-dangling",
    "warning",
    cause='An annotation\'s `image_id` is not among the images, also when it is "27" against 27.',
    unguarded="The annotation vanishes: `contains N annotations, but only M of them match to images in the file`.",
    remedy="Add the images, or use one type for both ids. `d2-guard fix` repairs the types.",
)

_ENCODINGS = {"utf-8-sig": "UTF-8 with a byte-order mark"}


def check_fields(table: Table) -> Iterator[Fault]:
    yield from _unreadable(table)
    yield from _odd_images(table)
    if (rows := table.is_odd("iscrowd")).any():
        what = 'an "iscrowd" that is not a number, which detectron2 takes for a crowd and skips'
        yield fault_in(table, rows, FIELD_INVALID, what, of="iscrowd", fix=table.advice('write "iscrowd" as 0 or 1'))
    if table.is_coco:
        yield from (fault.before_the_mapper() for fault in _loader_fields(table))
        yield from _duplicates(table)
    if table.strays:
        yield from _strays(table)


def _unreadable(table: Table) -> Iterator[Fault]:
    if table.encoding != "utf-8":
        encoding = _ENCODINGS.get(table.encoding, table.encoding.upper())
        message = f"{table.path} is saved as {encoding}, which detectron2 cannot read"
        yield Fault.of_file(table, DATASET_UNREADABLE.finding(message, fix=table.advice("save it as plain UTF-8")))
    if files := table.unreadable_files:
        finding = DATASET_UNREADABLE.finding(
            f"detectron2 cannot read {counted(len(files), 'annotation file')} in {table.name}",
            count=len(files),
            examples=[{"file_name": name, "because": why} for name, why in list(files.items())[:MAX_EXAMPLES]],
            fix="correct these files, or save them again as UTF-8 from the labelling tool",
        )
        yield Fault.of_file(table, finding)


def _odd_images(table: Table) -> Iterator[Fault]:
    sizes = {**table.odd_images.get("height", {}), **table.odd_images.get("width", {})}
    groups = (
        (
            table.odd_images.get("id"),
            "id",
            'an "id" that is missing, or of another type than the rest',
            "one type of id",
        ),
        (table.odd_images.get("file_name"), "file_name", 'no "file_name"', 'a "file_name" that is text'),
        (sizes, "size", 'a "width" or "height" that is not a positive whole number', "its size in pixels, as numbers"),
    )
    for odd, key, what, wanted in groups:
        if odd:
            finding = FIELD_INVALID.finding(
                f"{len(odd):,} of {len(table.file_names):,} images in {table.name} "
                f"{'has' if len(odd) == 1 else 'have'} {what}",
                count=len(odd),
                examples=[
                    table.image_example(row, **{f"stored {key}": repr(odd[row])[:80]})
                    for row in list(odd)[:MAX_EXAMPLES]
                ],
                fix=table.advice(f"give every image {wanted}"),
            )
            yield Fault.of_file(table, finding, list(odd) if key == "size" else ())


def _loader_fields(table: Table) -> Iterator[Fault]:
    if (rows := table.is_odd("id")).any():
        yield fault_in(
            table, rows, FIELD_INVALID, 'no usable "id"', of="id", fix=table.advice("number the annotations")
        )
    if (rows := table.is_odd("ignore")).any():
        fix = 'remove "ignore"; to have an object skipped in training, set "iscrowd" to 1'
        yield fault_in(table, rows, FIELD_INVALID, 'an "ignore" that is not 0', of="ignore", fix=fix)
    empty = table.no_rows()
    empty[[row for row, box in table.odd["bbox"].items() if box is None or box == []]] = True
    if (rows := empty & ~table.candidates).any():  # the box rules report the rest
        yield fault_in(table, rows, FIELD_INVALID, 'an empty "bbox"', fix='give these a "bbox" of four numbers')


def _repeated(identities: Sequence[Any]) -> set[Any]:
    if len(set(identities)) == len(identities):
        return set()
    return {each for each, times in Counter(identities).items() if times > 1} - {MISSING, None}


def _duplicates(table: Table) -> Iterator[Fault]:
    # detectron2 lets the old minival files repeat ids.
    identities = () if table.annotation_ids is None or "minival" in str(table.path) else table.annotation_ids
    if repeated := _repeated(identities):
        finding = ID_DUPLICATE.finding(
            f"{counted(len(repeated), 'annotation id')} in {table.name} {'is' if len(repeated) == 1 else 'are'} "
            "used more "
            "than once, so detectron2 refuses the file",
            count=len(repeated),
            examples=table.examples(np.array([each in repeated for each in identities])),
            fix=table.advice("give each annotation its own id"),
        )
        yield Fault.of_file(table, finding)
    if repeated := _repeated(table.image_ids):
        rows = [row for row, each in enumerate(table.image_ids) if each in repeated]
        finding = ID_DUPLICATE.finding(
            f"{table.name} repeats the image {'id' if len(repeated) == 1 else 'ids'} "
            f"{listed(sorted(repeated, key=str))}, "
            "so the last image of each gets the objects of all",
            count=len(repeated),
            examples=[table.image_example(row) for row in rows[:MAX_EXAMPLES]],
            fix='give each image its own id, and its annotations that "image_id"',
        )
        yield Fault.of_file(table, finding)


def _strays(table: Table) -> Iterator[Fault]:
    total = len(table) + len(table.strays)
    unowned = [(identity, image) for identity, image in table.strays if image is MISSING]
    lost = [(identity, image) for identity, image in table.strays if image is not MISSING]

    def examples(strays: Sequence[tuple[Any, Any]]) -> list[dict[str, Any]]:
        return [
            {"annotation_id": None if identity is MISSING else identity, "stored image_id": repr(image)[:80]}
            for identity, image in strays[:MAX_EXAMPLES]
        ]

    if unowned:
        message = f'{len(unowned):,} of {total:,} annotations in {table.name} lack an "image_id"'
        fix = "give each annotation the id of its image"
        yield Fault.of_file(
            table, FIELD_INVALID.finding(message, count=len(unowned), examples=examples(unowned), fix=fix)
        )
    if lost:
        as_text = {str(each) for each in table.image_ids}
        by_type = sum(str(image) in as_text for _, image in lost)
        finding = ID_DANGLING.finding(
            f"{len(lost):,} of {total:,} annotations in {table.name} belong to no image, so detectron2 drops them",
            count=len(lost),
            evidence=[f'{by_type:,} match an image but for the type, as "27" against 27'] if by_type else [],
            examples=examples(lost),
            fix=table.advice("use one type for both ids") if by_type else "add their images, or remove them",
        )
        yield Fault.of_file(table, finding)
