"""A finding together with the objects behind it, for those who confirm it or drop them."""

from dataclasses import dataclass
from typing import Any

from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.data.table import Mask, Table


@dataclass(frozen=True)
class Fault:
    finding: Finding
    rows: Mask
    table: Table
    verdict: Any = None
    """The `Verdict` behind a box-format finding."""


def fault_in(table: Table, rows: Mask, rule: Rule, what: str, *, of: str = "bbox", **details: Any) -> Fault:
    """The objects in `rows` have `what`. Examples show their field `of`."""
    count = int(rows.sum())
    message = f"{count:,} of {len(table):,} objects in {table.name} {'has' if count == 1 else 'have'} {what}"
    finding = rule.finding(message, count=count, examples=table.examples(rows, of=of), **details)
    return Fault(finding, rows, table)
