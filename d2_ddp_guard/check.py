"""`check_dataset`: the pre-flight's checks, as a function."""

import os
from collections.abc import Iterable
from typing import Any

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import worst_first
from d2_ddp_guard.core.requirements import hint_if_missing
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.data.checks import DatasetReport, find_faults
from d2_ddp_guard.data.coco import read_coco
from d2_ddp_guard.data.records import is_record, table_from_records
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.data.rules.sources import unreadable
from d2_ddp_guard.data.table import Table


def check_dataset(
    source: str | os.PathLike[str] | Iterable[Any],
    *,
    images: str | os.PathLike[str] | None = None,
    num_classes: int | None = None,
    cfg: Any = None,
) -> DatasetReport:
    """Check the boxes and classes of a dataset. A file or a list of records needs neither torch nor detectron2.

    Args:
        source: a COCO file, the name of a registered dataset, or detectron2 records.
        images: the image folder of a COCO file.
        num_classes: the model's class count. It wins over that of `cfg`.
        cfg: a detectron2 config, for its class count and its GUARD policy.

    Raises:
        GuardError: `source` cannot be read as a dataset.
    """
    table = _read(source, images)
    head, settings = None, Settings()
    if cfg is not None:
        from d2_ddp_guard.d2.config import guard_node
        from d2_ddp_guard.d2.heads import head_of_config

        head, settings = head_of_config(cfg), settings.updated(guard_node(cfg) or {})
    if num_classes is not None:
        head = Head(num_classes)
    findings = settings.apply_policy([fault.finding for fault in find_faults([table], head)])
    not_checked = ["image files", "masks and keypoints"]
    if head is None:
        not_checked.append("class ids against the model: no class count is known")
    summary = {"images": len(table.file_names), "annotations": len(table) + table.crowds}
    return DatasetReport(worst_first(findings), summary, not_checked)


def _read(source: Any, images: Any) -> Table:
    if not isinstance(source, (str, os.PathLike)):
        records = list(source)
        for index, record in enumerate(records):
            if not is_record(record):
                reason = f'record {index} is not a dict whose "annotations" are a list of dicts'
                raise GuardError([unreadable("the records", reason)])
        return table_from_records(records, name="the records")
    looks_like_a_path = isinstance(source, os.PathLike) or source.lower().endswith(".json")
    if looks_like_a_path or os.path.isfile(source):
        return read_coco(source, images=images)
    with hint_if_missing(f'"{source}" is not a file, and a registered dataset'):
        from d2_ddp_guard.d2 import datasets
    return datasets.read_table(str(source), datasets.load(str(source))[0])
