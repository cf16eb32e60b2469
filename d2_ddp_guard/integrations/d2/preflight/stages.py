"""Checks the data before the first step. One rank does the work, and all get the result."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from detectron2.utils import comm

from d2_ddp_guard.core import GuardError, errors_in, not_checked
from d2_ddp_guard.data import Fault, Requirements, Table
from d2_ddp_guard.data.checks import counts_in_words, examine_training_data
from d2_ddp_guard.data.probing import Probing
from d2_ddp_guard.engine.guard import Guard
from d2_ddp_guard.engine.preflight import Inspected
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.loading import datasets
from d2_ddp_guard.integrations.d2.loading.confirm import confirm
from d2_ddp_guard.integrations.d2.loading.mapper import is_stock, unwrapped
from d2_ddp_guard.integrations.d2.preflight import agreement, rehearsal
from d2_ddp_guard.integrations.d2.preflight.inspection import DataFile, Inspection, unconfirmed

IMAGE_SECONDS = 5.0
"""For the training images, and again for the test images. The mapper meets the rest."""

_logger = logging.getLogger("detectron2.guard")


class DataStages:
    """Its public methods are collective, and stop the job on an error."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._preflight = guard, guard.preflight
        self._is_first = guard.preflight.position == 0
        self._tables: list[Table] = []
        self._early: tuple[Requirements, Inspection] | None = None
        self._records_read: Any = None
        self._data_file = DataFile(guard.preflight.output_dir if self._is_first else None, guard.preflight.size)

    def before_building(self, names: Sequence[str], requirements: Requirements) -> dict[str, Any]:
        """For a trainer that will use detectron2's own loader and mapper on the datasets `names`.
        Returns those that the loader may take as they are, in place of loading them again."""
        loaded = self._load_everywhere(names, requirements)

        def inspect() -> Inspection:
            inspection = Inspection()
            sources = [datasets.read_registered(name, loaded.get(name, [None])[0]) for name in names]
            if sources and all(sources):
                self._tables = [source.table for source in sources if source]
                inspection.add_training_data(self._tables, requirements, Probing(seconds=IMAGE_SECONDS))
                self._early = requirements, inspection
            return inspection

        self._share("the training set", inspect if self._is_first else None)
        return {name: records for name, (records, is_random) in loaded.items() if not is_random}

    def was_for(self, loader: Any) -> None:
        """Not collective. `loader` holds what `before_building` checked, so that need not be read again."""
        self._records_read = private.take_apart(loader).records

    def on_loader(
        self, parts: private.LoaderParts, names: Sequence[str], model: torch.nn.Module, requirements: Requirements
    ) -> frozenset[str] | None:
        """Returns the rules that are settled, or None if the records could not be checked."""
        records = None if parts.records is None else datasets.Slice(parts.records, range(len(parts.records)))
        if self._preflight.any(not datasets.are_records(records)):
            self._share("the training set", partial(self._inspect_registered, names, requirements))
            return None
        checksums = self._preflight.gather(private.checksum_of(parts.records))
        if None in checksums or len(set(checksums)) > 1:
            agreement.agree_on_records(self._guard, records)
        # Of the ranks that hold the same records, one does the work.
        position = self._preflight.position
        does_the_work = checksums[position] is None or checksums.index(checksums[position]) == position
        mappers = [unwrapped(mapper) for mapper in parts.mappers]
        if parts.records is not self._records_read or not _is_stock_alone(mappers):
            self._early = None
        # A dataset's function may hold a collective, so if it must run again, it runs everywhere.
        slices = None
        if not self._preflight.any(self._early is not None):
            slices = self._preflight.run("the training set", datasets.split_by_dataset, parts.records, names)
        inspect = partial(self._inspect_loaded, slices or [(None, records)], mappers, model, requirements)
        return self._share("the training set", inspect if does_the_work else None, announce=True)

    def on_test_sets(
        self,
        names: Sequence[str],
        build_evaluator: Callable[[str], Any],
        requirements: Requirements,
        *,
        own_loader: bool = False,
    ) -> None:
        loaded = self._load_everywhere(names, requirements)
        # As at the end of training, every rank builds them: a constructor may hold a collective.
        evaluators = {name: rehearsal.try_building(partial(build_evaluator, name)) for name in names}

        def inspect() -> Inspection:
            inspection, probing = Inspection(), None if own_loader else Probing(seconds=IMAGE_SECONDS / len(names))
            for name in names:
                if source := datasets.read_registered(name, loaded.get(name, [None])[0]):
                    findings, left = rehearsal.examine_test_set(
                        name, source.table, self._tables, evaluators[name], requirements, probing, comm.get_world_size()
                    )
                    findings = rehearsal.past_any_loader(findings) if own_loader else findings
                    inspection.add_test_set(source.table, findings, left)
            return inspection

        self._share("the test sets", inspect if self._is_first else None, announce=True)

    def forget(self) -> None:
        """Not collective. Frees the tables."""
        self._tables, self._early, self._records_read = [], None, None

    def _load_everywhere(self, names: Sequence[str], requirements: Requirements) -> dict[str, tuple[Any, bool]]:
        """All but COCO files, which the first rank reads as they are stored."""
        loaded, findings = {}, []
        for name in names:
            try:
                if not datasets.stock_coco_file(name):
                    loaded[name] = datasets.load(name, requirements.terms)
            except GuardError as refusal:
                findings += refusal.findings
        self._preflight.agree(findings)
        return loaded

    def _inspect_loaded(
        self, slices: Any, mappers: list[Any], model: torch.nn.Module, requirements: Requirements
    ) -> Inspection:
        early, self._early = self._early, None
        if early and _asks_of(early[0]) == _asks_of(requirements):
            inspection = early[1]
        else:
            sources = [] if early else [datasets.read_loaded(name, records) for name, records in slices]
            self._tables = self._tables if early else [source.table for source in sources]

            def comes_through(fault: Fault) -> bool | None:
                if _is_stock_alone(mappers):
                    return True
                return confirm(
                    fault, next(each for each in sources if each.table is fault.table), _Chain(mappers), requirements
                )

            inspection = Inspection()
            inspection.add_training_data(self._tables, requirements, Probing(seconds=IMAGE_SECONDS), comes_through)
        inspection.add_anchor_fit(model, mappers[0] if len(mappers) == 1 else None, self._tables)
        return inspection

    def _inspect_registered(self, names: Sequence[str], requirements: Requirements) -> Inspection:
        """The loader's own records are out of reach, so what the config names is only a hint."""
        tables = []
        for name in names:
            try:
                source = (
                    datasets.read_registered(name) if self._is_first or not datasets.stock_coco_file(name) else None
                )
            except GuardError:
                continue
            tables += [source.table] if source and self._is_first else []
        why = "this loader does not hold its records in a list; each batch is still checked"
        faults = examine_training_data(tables, requirements, None).faults
        hints = [unconfirmed(finding, "loader") for finding in errors_in([fault.finding for fault in faults])]
        return Inspection([not_checked("the training set as a whole", why), *hints])

    def _share(
        self, what: str, inspect: Callable[[], Inspection] | None, *, announce: bool = False
    ) -> frozenset[str] | None:
        def inspect_and_record(inspect: Callable[[], Inspection]) -> Inspected:
            self._data_file.add(mine := inspect())
            if announce:
                _announce(mine)
            return mine.findings, mine.settled

        return self._preflight.share(what, inspect and partial(inspect_and_record, inspect))


@dataclass(frozen=True)
class _Chain:
    mappers: Sequence[Any]

    def __call__(self, record: Any) -> Any:
        return reduce(lambda value, mapper: mapper(value), self.mappers, record)


def _asks_of(requirements: Requirements) -> tuple[Any, ...]:
    return requirements.head, bool(requirements.masks), requirements.keypoints, requirements.semantic_head


def _is_stock_alone(mappers: Sequence[Any]) -> bool:
    return len(mappers) == 1 and is_stock(mappers[0])


def _announce(inspection: Inspection) -> None:
    if inspection.summary:
        _logger.info("Checked " + " ".join(counts_in_words(inspection.summary)))
    if inspection.not_checked:
        _logger.info(f"Not checked: {'; '.join(dict.fromkeys(inspection.not_checked))}.")
