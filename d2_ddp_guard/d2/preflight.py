"""Checks the whole training set before the first step."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.unchecked import not_checked
from d2_ddp_guard.core.words import counted, listed
from d2_ddp_guard.d2 import agreement, datasets, private
from d2_ddp_guard.d2.confirm import confirm
from d2_ddp_guard.d2.mapper import is_stock, unwrapped
from d2_ddp_guard.data.checks import find_faults
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, GEOMETRY_RULES
from d2_ddp_guard.data.rules.classes import NUM_CLASSES_TOO_LARGE, Head
from d2_ddp_guard.data.table import Table
from d2_ddp_guard.step.guard import Guard

_logger = logging.getLogger("detectron2.guard")


@dataclass
class Outcome:
    findings: list[Finding] = field(default_factory=list)
    settled: set[str] = field(default_factory=set)
    """Rules that were reported or dismissed, and that the mapper need not raise again."""


class Preflight:
    """Its public methods are collective, and stop the job on an error."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._ranks = guard, guard.job.ranks
        self._tables: list[Table] | None = None
        self._records_read: Any = None

    def before_building(self, names: Sequence[str], head: Head | None) -> dict[str, Any]:
        """For a trainer that will use detectron2's own loader and mapper on the datasets `names`.
        Returns those that the loader may take as they are, in place of loading them again."""
        loaded, errors = {}, []
        try:
            loaded = {name: datasets.load(name) for name in names}
        except GuardError as refusal:
            errors = refusal.findings
        self._guard.job.vote(errors)

        def check() -> Outcome:
            self._tables = [datasets.read_table(name, records) for name, (records, _) in loaded.items()]
            return _judge(self._tables, head, lambda _: True)

        is_first = self._ranks.rank == self._ranks.members[0]
        readable = all(datasets.are_records(records) for records, _ in loaded.values())
        self._share(self._guard.check("the training set", check) if is_first and readable else None)
        return {name: records for name, (records, is_random) in loaded.items() if not is_random}

    def on_loader(self, parts: private.LoaderParts, names: Sequence[str], head: Head | None) -> frozenset[str] | None:
        """Returns the rules that are settled, or None if the records could not be checked."""
        records = None if parts.records is None else datasets.Slice(parts.records, range(len(parts.records)))
        if self._ranks.vote([not datasets.are_records(records)]).result()[0]:
            self._share(self._guard.check("the training set", self._check_registered, names, head))
            return None
        # Of the ranks that hold the same records, one does the work.
        checksums = self._ranks.gather(private.checksum_of(parts.records))
        if None in checksums or len(set(checksums)) > 1:
            agreement.agree_on_records(self._guard, records)
        position = self._ranks.members.index(self._ranks.rank)
        does_the_work = checksums[position] is None or checksums.index(checksums[position]) == position
        # A dataset's function may hold a collective, so if it must run again, it runs everywhere.
        mappers, sources, outcome = [unwrapped(mapper) for mapper in parts.mappers], None, None
        if not self._reuses_tables(parts.records, mappers):
            sources = self._guard.check("the training set", datasets.split_by_dataset, parts.records, names)
        if does_the_work:
            outcome = self._guard.check("the training set", self._check_records, sources, records, mappers, head)
        return self._share(outcome)

    def was_for(self, loader: Any) -> None:
        """Not collective. `loader` holds what `before_building` read, so that need not be read again."""
        self._records_read = private.take_apart(loader).records

    def _reuses_tables(self, records: Any, mappers: list[Any]) -> bool:
        if records is not self._records_read or not _is_stock_alone(mappers):
            self._tables = None
        return bool(self._ranks.vote([self._tables is not None]).result()[0])

    def _check_records(self, sources: Any, records: Any, mappers: list[Any], head: Head | None) -> Outcome:
        sources = sources or [(None, records)]
        tables, self._tables = self._tables or [datasets.read_table(*source) for source in sources], None

        def comes_through(fault: Fault) -> bool | None:
            if _is_stock_alone(mappers):
                return True
            source = next(each for table, (_, each) in zip(tables, sources, strict=True) if table is fault.table)
            return confirm(fault, source, _Chain(mappers), head)

        outcome = _judge(tables, head, comes_through)
        objects, images = sum(map(len, tables)), sum(len(table.file_names) for table in tables)
        names = listed([table.name for table in tables])
        _logger.info(f"Checked {counted(objects, 'object')} in {counted(images, 'image')} of {names}.")
        return outcome

    def _check_registered(self, names: Sequence[str], head: Head | None) -> Outcome:
        """The loader's own records are out of reach, so what the config names is only a hint."""
        tables = []
        for name in names:
            try:
                records = datasets.load(name)[0]
            except GuardError:
                continue
            if datasets.are_records(records) and self._ranks.rank == self._ranks.members[0]:
                tables.append(datasets.read_table(name, records))
        why = "this loader does not hold its records in a list; each batch is still checked"
        hints = [_unconfirmed(fault.finding, "loader") for fault in find_faults(tables, head)]
        return Outcome([not_checked("the training set as a whole", why), *hints])

    def _share(self, outcome: Outcome | None) -> frozenset[str] | None:
        mine = outcome and [[finding.to_json() for finding in outcome.findings], sorted(outcome.settled)]
        outcomes = [each for each in self._ranks.gather(mine) if each]
        findings: list[Finding] = []
        for stored, _ in outcomes:  # ranks with different shards may repeat a rule
            seen = {finding.rule for finding in findings}
            findings += [Finding.from_json(each) for each in stored if each["rule"] not in seen]
        self._guard.job.agree(findings)
        return frozenset(rule for _, settled in outcomes for rule in settled) if outcomes else None


@dataclass(frozen=True)
class _Chain:
    mappers: Sequence[Any]

    def __call__(self, record: Any) -> Any:
        return reduce(lambda value, mapper: mapper(value), self.mappers, record)


def _is_stock_alone(mappers: Sequence[Any]) -> bool:
    return len(mappers) == 1 and is_stock(mappers[0])


def _judge(tables: Sequence[Table], head: Head | None, comes_through: Callable[[Fault], bool | None]) -> Outcome:
    outcome = Outcome()
    for fault in find_faults(tables, head):
        finding = fault.finding
        outcome.settled.add(finding.rule)
        if finding.rule in (BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id):
            outcome.settled |= GEOMETRY_RULES
        mendable = fault.rows.any() and (finding.severity == "error" or finding.rule == NUM_CLASSES_TOO_LARGE.id)
        answer = comes_through(fault) if mendable else True
        if answer is not False:
            outcome.findings.append(finding if answer else _unconfirmed(finding, "mapper"))
    return outcome


def _unconfirmed(finding: Finding, part: str) -> Finding:
    doubt = f"your own {part} may correct this; the guard could not tell from its output"
    return replace(finding, severity="note", evidence=[*finding.evidence, doubt])
