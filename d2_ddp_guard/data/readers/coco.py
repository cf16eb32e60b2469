"""Reads COCO, LVIS and panoptic files as they are stored, before detectron2's loader hides their faults."""

import gc
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.data import MISSING, XYWH, Ints, Kind, Mask, Table, columns
from d2_ddp_guard.data.masks import join_masks
from d2_ddp_guard.data.readers import jsonfile
from d2_ddp_guard.data.readers.coco_objects import Objects, column_of
from d2_ddp_guard.data.readers.other_formats import what_it_is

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
    """Classes are numbered as detectron2 numbers them. Raises GuardError if the file is not COCO."""
    data, encoding = jsonfile.read_utf8(os.fspath(path))
    return table_from_json(data, os.fspath(path), name=name, images=images, encoding=encoding)


def table_from_json(data: bytes, path: str, *, name: str | None = None, images: Any = None, **about: Any) -> Table:
    collecting = gc.isenabled()
    gc.disable()  # millions of new objects, and no cycle among them
    try:
        about |= {"path": path, "folder": os.fspath(images or ""), "name": name or path}
        with suppress(GuardError, msgspec.DecodeError):
            if parts := _split_by_guess(data, path):
                return _to_table(*parts, **about)
        content = jsonfile.decode(data, path, _File, _RawFile)
        return _to_table(content, content.annotations, **about)
    except msgspec.ValidationError as error:
        jsonfile.refuse(path, what_it_is(data, path, str(error)))
    finally:
        if collecting:
            gc.enable()


def _split_by_guess(data: bytes, path: str) -> tuple[_File, memoryview] | None:
    """The file without its annotations, and those. Guessing where they start and end spares the parser a pass over
    them; after a wrong guess, one of the two parts does not parse."""
    opening = _OPENING.match(data, max(data.find(b'"annotations"'), 0))
    closing = opening and _CLOSING.search(data, max(data.rfind(b'"image_id"'), opening.end()))
    if not opening or not closing:
        return None
    content = jsonfile.decode(data[: opening.end()] + data[closing.end() - 1 :], path, _File, _RawFile)
    annotations = memoryview(data)[opening.end() - 1 : closing.end()]
    return (content, annotations) if content.annotations in (_CUT_OUT, []) else None


def _to_table(content: _File, annotations: Any, path: str, folder: str, **about: Any) -> Table:
    image_ids, odd_image_ids = columns.identities(column_of(content.images, "id"))
    stuff = [category.get("id") for category in content.categories if not category.get("isthing", 1)]
    objects = Objects.read(annotations, image_ids, stuff, path)
    is_lvis = bool(content.images) and content.images[0].neg_category_ids is not MISSING
    kind: Kind = "panoptic" if objects.panoptic else "lvis" if is_lvis else "coco"

    categories = [each for each in content.categories if each.get("isthing", 1) or not objects.panoptic]
    declared, _ = columns.identities([category.get("id", MISSING) for category in categories])
    names = dict(zip(declared, (category.get("name", MISSING) for category in categories), strict=True))
    classes = sorted(names, key=lambda each: (0, each) if columns.is_number(each) else (1, str(each)))
    class_column = columns.finder(classes)(objects.category_ids).astype(np.float64)
    undeclared = np.flatnonzero(class_column < 0).tolist()
    class_column[undeclared] = np.nan

    sizes, odd_sizes = columns.sizes(column_of(content.images, "width"), column_of(content.images, "height"))
    file_names = [_file_name(each, kind) for each in content.images]
    image = objects.joined("image")
    table = Table(
        kind=kind,
        path=path,
        image_folder=folder or None,
        class_names=[names[each] for each in classes],
        declared_ids=declared,
        class_ids=classes,
        keypoint_names=categories[0].get("keypoints") or None if len(categories) == 1 else None,
        file_names=[_under(folder, each) for each in file_names],
        image_ids=image_ids,
        sizes=sizes,
        image=image,
        position=image,
        boxes=objects.joined("boxes"),
        modes=np.full(len(image), XYWH),
        categories=class_column,
        crowd=objects.joined("crowd"),
        annotation_ids=objects.ids,
        areas=objects.joined("areas"),
        ignored_modes=objects.joined("modes"),
        masks=None if objects.panoptic else join_masks(objects.masks),
        keypoint_numbers=objects.joined("keypoint_numbers"),
        keypoints_visible=objects.joined("keypoints_visible"),
        absent={"iscrowd": objects.joined("flagless"), "num_keypoints": objects.joined("uncounted")},
        odd={**objects.odd, "category_id": {row: objects.category_ids[row] for row in undeclared}},
        odd_images={
            "id": odd_image_ids | _of_the_rarer_type(image_ids),
            "file_name": {row: each for row, each in enumerate(file_names) if not isinstance(each, str)},
            **odd_sizes,
        },
        strays=objects.strays,
        **about,
    )
    table.position = _positions(image, ~table.unloaded)
    return table


def _of_the_rarer_type(identities: Sequence[Any]) -> columns.Odd:
    """detectron2 sorts the ids, so text and numbers cannot be mixed."""
    text = {row: each for row, each in enumerate(identities) if isinstance(each, str)}
    if 2 * len(text) <= len(identities):
        return text
    return {row: each for row, each in enumerate(identities) if row not in text}


def _file_name(image: _Image, kind: Kind) -> Any:
    if kind == "lvis" and image.file_name is MISSING and image.coco_url is not MISSING:
        return "/".join(str(image.coco_url).split("/")[-2:])
    return image.file_name


def _under(folder: str, file_name: Any) -> str | None:
    if not isinstance(file_name, str):
        return None
    return os.path.join(folder, file_name) if folder else file_name


def _positions(image: Ints, loaded: Mask) -> Ints:
    """Each object's index among those that the loader keeps for its image."""
    order = np.sort(image * len(image) + np.arange(len(image))) % max(len(image), 1)  # a stable sort, but quicker
    before = np.cumsum(loaded[order]) - loaded[order]
    counts = np.bincount(image)
    positions = np.empty_like(image)
    positions[order] = before - before[np.repeat(np.cumsum(counts) - counts, counts)]
    return positions
