"""Runs the annotation rules over tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.data.rules.boxes import check_boxes
from d2_ddp_guard.data.rules.classes import Head, check_classes
from d2_ddp_guard.data.table import Table


@dataclass(frozen=True)
class DatasetReport:
    findings: list[Finding]
    """Errors first."""
    summary: dict[str, int]
    not_checked: list[str]


def find_faults(tables: Sequence[Table], head: Head | None, *, whole: bool = True) -> list[Fault]:
    """`whole` is False for a record or a batch, which cannot show a dataset's format or class count."""
    boxes = [fault for table in tables for fault in check_boxes(table, judge_format=whole)]
    return [*boxes, *check_classes(tables, head, whole=whole)]
