"""Reads registered datasets, and a loader's records, into tables."""

import mmap
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.stacks import format_frames
from d2_ddp_guard.d2.randomness import random_state_kept
from d2_ddp_guard.data.checks import find_faults
from d2_ddp_guard.data.coco import read_coco
from d2_ddp_guard.data.records import is_record, table_from_records
from d2_ddp_guard.data.rules import sources
from d2_ddp_guard.data.table import MODE_MISSING, XYWH, Table

# Reading a COCO file a second time is worth it for annotation ids only while that is quick.
_MOST_BYTES_READ_AGAIN = 32 << 20


@dataclass(frozen=True)
class Slice(Sequence[Any]):
    """Some of a loader's records, read on demand."""

    records: Any
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.records[self.indices[index]]


def training_names(cfg: Any) -> list[str]:
    names = getattr(getattr(cfg, "DATASETS", None), "TRAIN", ())
    return [names] if isinstance(names, str) else list(names)


def load(name: str) -> tuple[Any, bool]:
    """The dataset, and whether loading it drew random numbers. Raises GuardError with the cause."""
    if name not in DatasetCatalog:
        raise GuardError([sources.not_registered(name, DatasetCatalog.list())])
    try:
        with random_state_kept() as moved:
            records, is_random = DatasetCatalog.get(name), moved()
    except Exception as error:
        raise GuardError(_why_unreadable(name, error)) from error
    if isinstance(records, list) and not records:
        raise GuardError([sources.unreadable(f'"{name}"', "it has no images")])
    return records, is_random


def _why_unreadable(name: str, error: Exception) -> list[Finding]:
    frames = traceback.extract_tb(error.__traceback__)
    json_file = _metadata(name, "json_file")
    if json_file and any(frame.name == "load_coco_json" for frame in frames):
        try:
            table = read_coco(json_file, name=f'"{name}"', images=_metadata(name, "image_root"))
        except GuardError as refusal:
            return refusal.findings
        if errors := errors_in([fault.finding for fault in find_faults([table], None)]):
            return errors
    source = f'"{name}" ({json_file})' if json_file else f'"{name}"'
    stack = format_frames(frames)
    return [sources.unreadable(source, f"{type(error).__name__}: {error}", stack=stack)]


def are_records(records: Any) -> bool:
    return isinstance(records, Sequence) and len(records) > 0 and is_record(records[0])


def split_by_dataset(records: Any, names: Sequence[str]) -> list[tuple[str | None, Slice]]:
    """A loader's records do not say where they came from, but they keep the order of their datasets."""
    everything = Slice(records, range(len(records)))
    if len(names) <= 1 or any(name not in DatasetCatalog for name in names):
        return [(names[0] if len(names) == 1 else None, everything)]
    keys = [_key(record) for record in everything]
    parts, start = [], 0
    for name in names:
        end = start
        with suppress(GuardError):
            dataset = load(name)[0]
            for record in dataset if are_records(dataset) else ():
                end += end < len(keys) and keys[end] == _key(record)
        parts.append((name, Slice(records, range(start, end))))
        start = end
    return [part for part in parts if len(part[1])] if start == len(keys) else [(None, everything)]


def _key(record: Any) -> str:
    return f"{record.get('file_name')} {record.get('image_id')} {len(record.get('annotations') or ())}"


def read_table(name: str | None, records: Sequence[Any]) -> Table:
    table = table_from_records(
        records, name=f'"{name}"' if name else "the training set", class_names=_metadata(name, "thing_classes")
    )
    json_file = _metadata(name, "json_file")
    if json_file and os.path.isfile(json_file) and (table.modes == XYWH).all():
        table.json_file = os.fspath(json_file)
        if os.path.getsize(json_file) <= _MOST_BYTES_READ_AGAIN or _mentions_bbox_mode(json_file):
            with suppress(GuardError):
                _add_what_the_loader_drops(table, read_coco(json_file))
    return table


def _metadata(name: str | None, key: str) -> Any:
    return MetadataCatalog.get(name).get(key) if name in MetadataCatalog else None


def _mentions_bbox_mode(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b'"bbox_mode"') >= 0


def _add_what_the_loader_drops(table: Table, stored: Table) -> None:
    """Annotation ids, areas and `bbox_mode` keys, for the objects that reached the records unchanged."""
    stored_rows: dict[Any, list[int]] = {}
    for row, key in reversed(list(enumerate(_object_keys(stored)))):
        stored_rows.setdefault(key, []).append(row)
    rows = np.array([(stored_rows.get(key) or [-1]).pop() for key in _object_keys(table)], dtype=np.int64)
    found = rows >= 0
    if not found.any():  # the records do not come from this file
        table.json_file = None
        return
    assert stored.annotation_ids is not None and stored.areas is not None and stored.ignored_modes is not None
    table.annotation_ids = [stored.annotation_ids[row] if row >= 0 else None for row in rows]
    table.areas = np.where(found, stored.areas[rows], np.nan)
    table.ignored_modes = np.where(found, stored.ignored_modes[rows], MODE_MISSING)
    table.declared_ids = stored.declared_ids


def _object_keys(table: Table) -> Iterator[Any]:
    return ((str(table.image_ids[image]), box.tobytes()) for image, box in zip(table.image, table.boxes, strict=True))
