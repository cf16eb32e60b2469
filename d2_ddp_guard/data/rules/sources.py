"""Finds datasets that cannot be loaded at all, and fields that detectron2's loader crashes on or misreads."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from d2_ddp_guard.core import MAX_EXAMPLES, Finding, Rule, Vocabulary, counted, did_you_mean, listed
from d2_ddp_guard.data import MISSING, Fault, Table, columns, faults_in, file_fault

DATASET_NOT_REGISTERED = Rule(
    "dataset-not-registered",
    "error",
    cause='A dataset name is misspelt, was registered in the parent process only, or is written as `("name")`, which '
    "is a string and not a tuple.",
    unguarded="`KeyError: Dataset '...' is not registered!`",
    remedy='Register it inside the function that `launch` runs. Write one name as `("name",)`.',
)
DATASET_UNREADABLE = Rule(
    "dataset-unreadable",
    "error",
    cause="A dataset's file is missing or is not COCO JSON, its function raises, or it has no images.",
    unguarded="A traceback from inside the loader, which may not name the file.",
    remedy="Correct the file or its path. `d2-guard fix` saves a COCO file again as plain UTF-8.",
)

FIELD_INVALID = Rule(
    "field-invalid",
    "error",
    cause='A needed field is missing or has a type that breaks: `"iscrowd": "0"`, an empty or five-number box, '
    "numbers as text, no `id`, a non-zero `ignore`.",
    unguarded="`KeyError: 'bbox'`, `cannot reshape array`, `contains empty 'bbox' value`, or the object is misread.",
    remedy="Give the field the type that COCO specifies. `d2-guard fix` repairs ids and numbers stored as text.",
)
FIELD_UNREAD = Rule(
    "field-unread",
    "warning",
    cause="Objects have a field that would change them, such as an angle or an ignore flag, and it is not read. It is "
    "a note for Pascal VOC's `difficult`, which takes effect only in a validation or test split.",
    unguarded="No error. A rotated box is trained on as if it were axis-aligned, and an ignored object like any other.",
    remedy="Store rotated boxes as polygons, and remove the objects that should be ignored.",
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
    cause='An annotation\'s `image_id` matches no image. This includes a mismatch of types, such as "27" and 27.',
    unguarded="The annotation vanishes: `contains N annotations, but only M of them match to images in the file`.",
    remedy="Add the images, or use one type for both ids. `d2-guard fix` repairs the types.",
)

_IMAGE_FIELDS = {
    "id": ('an "id" that is missing, or of another type than the rest', "one type of id"),
    "file_name": ('no "file_name"', 'a "file_name" that is text'),
    "size": ('a "width" or "height" that is not a positive whole number', "its size in pixels, as numbers"),
}


def not_registered(name: str, registered: Iterable[str], terms: Vocabulary) -> Finding:
    message = f'no dataset "{name}" is registered{did_you_mean(name, registered)}'
    fix = "register it inside the function that launch() runs, so that every rank does"
    return DATASET_NOT_REGISTERED.finding(message, fix=f"{fix}; with tools/train_net.py, {terms.register_coco}")


def not_a_tuple(key: str, value: str) -> Finding:
    message = f'{key} is the string "{value}", so detectron2 would look for a dataset "{value[0]}"'
    return DATASET_NOT_REGISTERED.finding(message, fix=f'add the comma that makes it a tuple: ("{value}",)')


def unreadable(source: str, reason: str, *, stack: str = "") -> Finding:
    fix = "correct the dataset's file, its path or the function that loads it"
    return DATASET_UNREADABLE.finding(f"cannot read {source}: {reason}", stack=stack, fix=fix)


def check_fields(table: Table) -> Iterator[Fault]:
    yield from (Fault(each, table.no_rows(), table) for each in (table.origin.findings if table.origin else ()))
    yield from _unreadable(table)
    yield from _odd_images(table)
    what = 'an "iscrowd" that is not a number, which detectron2 takes for a crowd and skips'
    is_mended = any(columns.as_flag(each) is not None for each in table.odd.get("iscrowd", {}).values())
    fix = table.advice('write "iscrowd" as 0 or 1', is_mended=is_mended)
    yield from faults_in(table, table.is_odd("iscrowd"), FIELD_INVALID, what, of="iscrowd", fix=fix)
    if table.is_coco:
        yield from (fault.before_the_mapper() for fault in _loader_fields(table))
        yield from _duplicates(table)
    yield from _strays(table)


def _unreadable(table: Table) -> Iterator[Fault]:
    if table.encoding != "utf-8":
        encoding = "UTF-8 with a byte-order mark" if table.encoding == "utf-8-sig" else table.encoding.upper()
        message = f"{table.path} is saved as {encoding}, which detectron2 cannot read"
        yield file_fault(table, DATASET_UNREADABLE, message, fix=table.advice("save it as plain UTF-8"))


def _odd_images(table: Table) -> Iterator[Fault]:
    sizes = {**table.odd_images.get("height", {}), **table.odd_images.get("width", {})}
    for key, (what, wanted) in _IMAGE_FIELDS.items():
        if odd := sizes if key == "size" else table.odd_images.get(key):
            have = "has" if len(odd) == 1 else "have"
            message = f"{len(odd):,} of {len(table.file_names):,} images in {table.name} {have} {what}"
            shown = list(odd)[:MAX_EXAMPLES]
            examples = [table.image_example(row, **{f"stored {key}": repr(odd[row])[:80]}) for row in shown]
            is_mended = any(_is_mended(table, key, value) for value in odd.values())
            yield file_fault(
                table,
                FIELD_INVALID,
                message,
                images=list(odd) if key == "size" else (),
                count=len(odd),
                evidence=table.spelling_of(key),
                examples=examples,
                fix=table.advice(f"give every image {wanted}", is_mended=is_mended),
            )


def _is_mended(table: Table, key: str, value: Any) -> bool:
    """True if `d2-guard fix` can repair this value of an image's field."""
    if key == "size":
        number = columns.to_float(value)
        return number.is_integer() if number > 0 else table.image_folder is not None
    return key == "id" and isinstance(value, (int, float, str))


def _loader_fields(table: Table) -> Iterator[Fault]:
    fix = table.advice('give each annotation an "id" that is a number of its own')
    yield from faults_in(table, table.is_odd("id"), FIELD_INVALID, 'no usable "id"', of="id", fix=fix)
    what = 'an "ignore" that is not 0, so detectron2 refuses the file'
    fix = 'remove "ignore"; to have an object skipped in training, set "iscrowd" to 1'
    yield from faults_in(table, table.is_odd("ignore"), FIELD_INVALID, what, of="ignore", fix=fix)
    what = 'a "rotation" among its "attributes", as CVAT writes it, and detectron2 ignores that rotation'
    fix = 'export the task as "CVAT for images", whose rotated boxes are read as polygons'
    yield from faults_in(table, table.is_odd("rotation"), FIELD_UNREAD, what, of="rotation", fix=fix)
    empty = table.rows_at([row for row, box in table.odd["bbox"].items() if box is None or box == []])
    rows = empty & ~table.candidates  # the box rules report the rest
    yield from faults_in(table, rows, FIELD_INVALID, 'an empty "bbox"', fix='give these a "bbox" of four numbers')


def _repeated(identities: Sequence[Any]) -> set[Any]:
    if columns.are_distinct(identities):
        return set()
    return {each for each, times in Counter(identities).items() if times > 1} - {MISSING, None}


def _duplicates(table: Table) -> Iterator[Fault]:
    # detectron2 lets the old minival files repeat ids.
    identities = () if table.annotation_ids is None or "minival" in str(table.path) else table.annotation_ids
    if repeated := _repeated(identities):
        these = f"{counted(len(repeated), 'annotation id')} in {table.name} {'is' if len(repeated) == 1 else 'are'}"
        message = f"{these} used more than once, so detectron2 refuses the file"
        examples = table.examples(np.array([each in repeated for each in identities]))
        fix = table.advice("give each annotation its own id")
        yield file_fault(table, ID_DUPLICATE, message, count=len(repeated), examples=examples, fix=fix)
    if repeated := _repeated(table.image_ids):
        these = f"{'id' if len(repeated) == 1 else 'ids'} {listed(sorted(repeated, key=str))}"
        message = f"{table.name} repeats the image {these}, so the last image of each gets the objects of all"
        rows = [row for row, each in enumerate(table.image_ids) if each in repeated]
        examples = [table.image_example(row) for row in rows[:MAX_EXAMPLES]]
        fix = 'give each image its own id, and its annotations that "image_id"'
        yield file_fault(table, ID_DUPLICATE, message, count=len(repeated), examples=examples, fix=fix)


def _strays(table: Table) -> Iterator[Fault]:
    def fault(rule: Rule, strays: Sequence[tuple[Any, Any]], what: str, **details: Any) -> Fault:
        message = f"{len(strays):,} of {len(table) + len(table.strays):,} annotations in {table.name} {what}"
        shown = [(None if identity is MISSING else identity, image) for identity, image in strays[:MAX_EXAMPLES]]
        examples = [{"annotation_id": identity, "stored image_id": repr(image)[:80]} for identity, image in shown]
        return file_fault(table, rule, message, count=len(strays), examples=examples, **details)

    if unowned := [(identity, image) for identity, image in table.strays if image is MISSING]:
        yield fault(
            FIELD_INVALID,
            unowned,
            'cannot be loaded without an "image_id"',
            evidence=table.spelling_of("image_id"),
            fix="give each annotation the id of its image",
        )
    if lost := [(identity, image) for identity, image in table.strays if image is not MISSING]:
        as_text = {str(each) for each in table.image_ids}
        by_type = sum(str(image) in as_text for _, image in lost)
        evidence = [f'for {by_type:,}, only the type of the id differs, as in "27" and 27'] if by_type else []
        fix = table.advice("use one type for both ids") if by_type else "add their images, or remove them"
        yield fault(
            ID_DANGLING, lost, 'would be dropped, because no image has their "image_id"', evidence=evidence, fix=fix
        )
