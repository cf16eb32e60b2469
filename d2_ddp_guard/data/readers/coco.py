"""Reads COCO, LVIS and panoptic files as they are stored, before detectron2's loader hides their faults."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data import MISSING, XYWH, Ints, Kind, Mask, Table, columns
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.readers.coco_objects import JsonListBody, ObjectReader, decode_stretch
from d2_ddp_guard.data.readers.stretches import FileText, Text, find, find_last
from d2_ddp_guard.data.table import PanopticLabels
from d2_ddp_guard.runtime.collector import no_collecting

_OPENING, _CLOSING = re.compile(rb'"annotations"\s*:\s*\['), re.compile(rb"\}\s*\]")
_NO_ANNOTATIONS, _CUT_OUT = msgspec.Raw(b"[ ]"), msgspec.Raw(b"[]")


class _Image(msgspec.Struct, gc=False):
    id: Any = MISSING
    file_name: Any = MISSING
    width: Any = MISSING
    height: Any = MISSING
    coco_url: Any = MISSING
    neg_category_ids: Any = MISSING


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[dict[str, Any]]
    annotations: Any = _NO_ANNOTATIONS


class _RawFile(_File):
    annotations: msgspec.Raw = _NO_ANNOTATIONS


def read_coco(path: str | os.PathLike[str], *, name: str | None = None, images: Any = None) -> Table:
    """Reads a COCO file into a table.

    Classes are numbered as detectron2 numbers them. Raises GuardError if the file is not COCO.
    """
    path = os.fspath(path)
    with suppress(OSError, ValueError):
        if os.path.isfile(path) and (size := os.path.getsize(path)) <= jsonfile.MOST_BYTES:
            table = _read_by_guess(FileText(path, size), path, name=name, images=images)
            if table is not None:
                return _with_misspelt_keys(table, FileText(path, size))
    data, encoding = jsonfile.read_utf8(path)
    return _with_misspelt_keys(table_from_json(data, path, name=name, images=images, encoding=encoding), data)


def _with_misspelt_keys(table: Table, text: Text) -> Table:
    """Looks for each key that entries lack under another spelling, such as "fileName" for "file_name"."""
    stored = {
        "file_name": table.odd_images["file_name"].values(),
        "image_id": [image for _, image in table.strays],
        "category_id": table.odd.get("category_id", {}).values(),
    }
    spellings = {}
    for key in (key for key, values in stored.items() if any(value is MISSING for value in values)):
        other = re.compile(rf'"(?!{key}")(?i:{key.replace("_", "[_ -]?")})"(?=\s*:)'.encode())
        if place := find(text, other, 0, len(text)):
            spellings[key] = jsonfile.decode(bytes(text[place[0] : place[1]]), table.name)
    table.misspelt_keys = spellings
    return table


def parent_category_of(categories: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the category with the id 0, if it is the supercategory of another, as in Roboflow's files."""
    for parent in (each for each in categories if each.get("id") == 0):
        if any(each.get("supercategory", ...) == parent.get("name") for each in categories if each is not parent):
            return parent
    return None


def table_from_json(data: bytes, path: str, **about: Any) -> Table:
    """Parses COCO annotations in UTF-8 into a table.

    `about` may hold `name` and `images`, as for `read_coco`, and the `encoding` that the file is stored in.
    """
    if (table := _read_by_guess(data, path, **about)) is not None:
        return table
    try:
        with no_collecting():
            content = jsonfile.decode(data, path, _File, _RawFile)
            return _to_table(content, content.annotations, path, **about)
    except msgspec.ValidationError as error:
        jsonfile.refuse(path, jsonfile.what_it_is(data, path, str(error)))


def _read_by_guess(text: Text, path: str, **about: Any) -> Table | None:
    """Reads the file on a guess of where its annotations start and end, or returns None if the guess is wrong.

    The guess spares the parser a pass over them. After a wrong one, either they or the rest of the file do not parse.
    """
    opening = find(text, _OPENING, 0, len(text))
    closing = opening and find(text, _CLOSING, max(find_last(text, b'"image_id"'), opening[1]), len(text))
    if opening and closing:
        with suppress(GuardError, msgspec.DecodeError), no_collecting():
            rest = b"".join([text[: opening[1]], text[closing[1] - 1 :]])
            content = decode_stretch(rest, path, _File, _RawFile)
            if content.annotations in (_CUT_OUT, []):
                return _to_table(content, JsonListBody(text, opening[1], closing[1] - 1), path, **about)
    return None


def _to_table(content: _File, annotations: Any, path: str, name: str | None = None, **about: Any) -> Table:
    images, categories, folder = content.images, content.categories, os.fspath(about.pop("images", None) or "")
    image_ids, odd_image_ids = columns.identities([each.id for each in images])
    declared, names = _classes_of(categories)
    stuff = [category.get("id") for category in categories if not category.get("isthing", 1)]
    things = [category for category in categories if category.get("isthing", 1)]
    objects = ObjectReader(image_ids, list(names), list(_classes_of(things)[1]), stuff, path).read(annotations)
    is_lvis = bool(images) and images[0].neg_category_ids is not MISSING
    kind: Kind = "panoptic" if objects.labels else "lvis" if is_lvis else "coco"
    if objects.labels:
        categories, (declared, names) = things, _classes_of(things)

    sizes, odd_sizes = columns.sizes([each.width for each in images], [each.height for each in images])
    file_names = [_lvis_name(each) for each in images] if kind == "lvis" else [each.file_name for each in images]
    stored = objects.columns
    table = Table(
        name=name or path,
        kind=kind,
        path=path,
        image_folder=folder or None,
        class_names=list(names.values()),
        declared_ids=declared,
        class_ids=list(names),
        keypoint_names=categories[0].get("keypoints") or None if len(categories) == 1 else None,
        file_names=[(os.path.join(folder, n) if folder else n) if isinstance(n, str) else None for n in file_names],
        image_ids=image_ids,
        sizes=sizes,
        position=stored["image"],
        modes=np.full(len(objects.ids), XYWH, dtype=np.int8),
        annotation_ids=objects.ids,
        masks=None if objects.labels else objects.masks,
        absent={key: stored.pop(key) for key in ("iscrowd", "num_keypoints")},
        odd=objects.odd,
        odd_images={
            "id": odd_image_ids | _of_the_rarer_type(image_ids),
            "file_name": {row: each for row, each in enumerate(file_names) if not isinstance(each, str)},
            **odd_sizes,
        },
        strays=objects.strays,
        **stored,
        **about,
    )
    if objects.labels and images:  # the folder is where panopticapi looks by default
        files, ids = zip(*(objects.labels.get(row, (None, ())) for row in range(len(images))), strict=True)
        table.panoptic = PanopticLabels(files, ids, os.path.splitext(path)[0])
    if not objects.labels and parent_category_of(categories) is not None:
        table.has_unused_parent = not (table.categories == list(names).index(0)).any()
    table.position = _positions(table.image, ~table.unloaded)
    return table


def _classes_of(categories: Sequence[dict[str, Any]]) -> tuple[list[Any], dict[Any, Any]]:
    """Returns the ids as they are declared, and the name of each in the order in which detectron2 numbers them."""
    declared, _ = columns.identities([category.get("id", MISSING) for category in categories])
    names = dict(zip(declared, (category.get("name", MISSING) for category in categories), strict=True))
    ordered = sorted(names, key=lambda each: (0, each) if columns.is_number(each) else (1, str(each)))
    return declared, {each: names[each] for each in ordered}


def _of_the_rarer_type(identities: Sequence[Any]) -> columns.Odd:
    """Returns by row the ids of the rarer type, if text and numbers are mixed. detectron2 cannot sort such a mix."""
    text = {row: each for row, each in enumerate(identities) if type(each) is str}
    rest = {row: each for row, each in enumerate(identities) if row not in text} if text else {}
    return text if 2 * len(text) <= len(identities) else rest


def _lvis_name(image: _Image) -> Any:
    is_in_url = image.file_name is MISSING and image.coco_url is not MISSING
    return "/".join(str(image.coco_url).split("/")[-2:]) if is_in_url else image.file_name


def _positions(image: Ints, loaded: Mask) -> Ints:
    """Returns each object's index among those that the loader keeps for its image."""
    order = np.sort(image * len(image) + np.arange(len(image))) % max(len(image), 1)  # a stable sort, but quicker
    before = np.cumsum(loaded[order]) - loaded[order]
    counts = np.bincount(image)
    positions = np.empty_like(image)
    positions[order] = before - before[np.repeat(np.cumsum(counts) - counts, counts)]
    return positions
