"""Pairs a finding with the objects behind it, for the code that confirms it or drops them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from d2_ddp_guard.core import Finding, Rule
from d2_ddp_guard.core.catalogue import import_rules_of
from d2_ddp_guard.data.geometry import Mask
from d2_ddp_guard.data.requirements import Requirements
from d2_ddp_guard.data.table import Table


@dataclass(frozen=True)
class Fault:
    """Pairs a finding with the objects or images that it is about.

    A fault with neither `rows` nor `images` arises before the mapper, and no mapper can mend it.
    """

    finding: Finding
    rows: Mask
    table: Table
    verdict: Any = None
    """The `Verdict` behind a box-format finding."""
    images: Sequence[int] = ()

    def before_the_mapper(self) -> "Fault":
        return replace(self, rows=self.table.no_rows())


DatasetCheck = Callable[[Table, Requirements], Iterable[Fault]]
_DATASET_CHECKS: list[DatasetCheck] = []


def dataset_check(check: DatasetCheck) -> DatasetCheck:
    """Marks a check that needs no other's result. It then runs on every training set."""
    _DATASET_CHECKS.append(check)
    return check


def run_dataset_checks(table: Table, requirements: Requirements) -> list[Fault]:
    import_rules_of("data")  # importing a rule's module registers its dataset checks
    return [fault for check in _DATASET_CHECKS for fault in check(table, requirements)]


def fault_in(table: Table, rows: Mask, rule: Rule, what: str, *, of: str = "bbox", **details: Any) -> Fault:
    """Returns a fault which says that the objects in `rows` have `what`.

    Examples show their field `of`, unless `details` gives others.
    """
    count = int(rows.sum())
    message = f"{count:,} of {len(table):,} objects in {table.name} {'has' if count == 1 else 'have'} {what}"
    details.setdefault("examples", table.examples(rows, of=of))
    return file_fault(table, rule, message, rows=rows, count=count, **details)


def faults_in(table: Table, rows: Mask, rule: Rule, what: str, **details: Any) -> list[Fault]:
    """Returns a list with the result of `fault_in`, or an empty one if `rows` marks no object."""
    return [fault_in(table, rows, rule, what, **details)] if rows.any() else []


def file_fault(table: Table, rule: Rule, message: str, rows: Any = None, images: Any = (), **details: Any) -> Fault:
    """Returns a fault of the dataset as a whole, unless it is given the `rows` or the `images` behind it."""
    details["fix"] = table.terms.fixes.get(rule.id, details.get("fix", ""))
    return Fault(rule.finding(message, **details), table.no_rows() if rows is None else rows, table, images=images)
