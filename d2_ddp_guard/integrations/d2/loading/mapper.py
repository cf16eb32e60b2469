"""Checks each record before detectron2 flips, clips or drops the evidence."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.data import DatasetMapper

from d2_ddp_guard.core import YACS, Finding, Reporter, Settings, Terms, check_broke, errors_in, terminal
from d2_ddp_guard.data import Fault, Head
from d2_ddp_guard.data.checks import find_faults, is_plainly_sound
from d2_ddp_guard.data.readers.records import is_record, table_from_records
from d2_ddp_guard.data.rules.box_format import FormatPool
from d2_ddp_guard.data.rules.boxes import BOX_NOT_FINITE, GEOMETRY_RULES, check_boxes
from d2_ddp_guard.dist.process import guard_error
from d2_ddp_guard.integrations.d2.loading import crashes, samples
from d2_ddp_guard.integrations.d2.loading.confirm import confirm_format
from d2_ddp_guard.integrations.d2.loading.reading import Slate
from d2_ddp_guard.step.adapter import SampleFindings
from d2_ddp_guard.step.ground_truth import is_unsafe, rows_without

FINDINGS_KEY = "_d2_guard"
"""Workers cannot report, so a sample with findings carries them to the hook under this key."""

_MOST_FROM_A_LIST, _MOST_FROM_A_STREAM = 64, 8


@dataclass(frozen=True)
class MapperConfig:
    """What the hook tells the mapper that it installs."""

    settings: Settings
    head: Head | None
    slate: Slate
    terms: Terms
    settled: frozenset[str] | None
    """The rules that the pre-flight has reported or dismissed. None if it could not read the records."""
    fallbacks: Sequence[Any] = ()
    """Records that may stand in for one whose image cannot be read."""


def is_stock(mapper: Any) -> bool:
    """Whether the boxes and classes that come out are certain to be those that went in."""
    return type(mapper) is DatasetMapper and mapper.is_train and not mapper.recompute_boxes


def unwrapped(mapper: Any) -> Any:
    return unwrapped(mapper.mapper) if isinstance(mapper, GuardedMapper) else mapper


class GuardedMapper:
    """Wraps any mapper, and checks the record before it and the sample after it. Picklable.

    `GuardHook` installs one by itself. Used alone, it raises `GuardError` on an error, prints warnings, and
    drops objects that the mapper left empty or not finite. A sound sample is returned untouched.

    Args:
        num_classes: when given, class ids are checked against it.
    """

    def __init__(self, mapper: Callable[[Any], Any], *, num_classes: int | None = None) -> None:
        self.mapper = unwrapped(mapper)
        self._head = None if num_classes is None else Head(num_classes)
        self._config: MapperConfig | None = None
        self._settled: frozenset[str] = frozenset()
        self._pool: FormatPool[Any] = FormatPool()
        self._reporter: Reporter | None = None
        self._fallbacks = FallbackRecords()
        self._broken = False

    def configure(self, config: MapperConfig) -> "GuardedMapper":
        self._config, self._head = config, config.head
        self._fallbacks = FallbackRecords(config.fallbacks)
        if config.settled is not None:
            self._settled, self._pool.is_open = config.settled, False
        return self

    def __call__(self, record: Any) -> Any:
        if self._config is None:
            return self._call_alone(record)
        name = record.get("file_name") if isinstance(record, Mapping) else None
        self._config.slate.now_reading(name)
        self._fallbacks.offer(record)
        try:
            sample, found = self._map(record)
        except Exception as error:
            replacement = self._replace(record, error, self._config.settings)
            if replacement is None:
                self._config.slate.failed_on(name)
                raise
            sample, found = replacement
        self._config.slate.now_reading(None)
        # The hook checks the sample itself, as the model will get it.
        if (found.kept or found.dropped or found.replaced) and isinstance(sample, dict):
            sample = copy.copy(sample)
            sample[FINDINGS_KEY] = found
        return sample

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "mapper":
            raise AttributeError(name)
        return getattr(self.mapper, name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reporter": None}

    def _replace(self, record: Any, error: Exception, settings: Settings) -> tuple[Any, SampleFindings] | None:
        """Another record's sample, if `error` is the fault of this one's image and the user allows it."""
        if settings.on_bad_sample != "drop" or not isinstance(record, Mapping):
            return None
        files = (record.get(key) for key in ("file_name", "sem_seg_file_name"))
        causes = (crashes.explain_loading(error, os.fspath(each)) for each in files if each)
        cause = next((finding for findings in causes for finding in findings), None)
        if cause is None or not settings.may_act_on(cause) or cause.rule in settings.stop:
            return None
        for fallback in self._fallbacks.in_turn():
            with suppress(Exception):  # its image may be bad as well
                sample, found = self._map(fallback)
                if isinstance(sample, dict):
                    found.replaced.append(cause)
                    return sample, found
        return None

    def _call_alone(self, record: Any) -> Any:
        sample, found = self._map(record)
        faults = self._checked("samples", samples.check_sample, sample, self._head)
        findings = [*found.dropped, *found.kept, *(fault.finding for fault in faults)]
        if errors := errors_in(findings):
            raise guard_error(errors)
        for finding in findings:
            self._reporter = self._reporter or Reporter()
            self._reporter.report_recurring(finding)
        unsafe = [fault for fault in faults if is_unsafe(fault)]
        return samples.with_only(sample, rows_without(unsafe)) if unsafe else sample

    def _map(self, record: Any) -> tuple[Any, SampleFindings]:
        found = SampleFindings(kept=self._checked("records", self._judge_pool, record))
        faults = self._checked("records", self._check_record, record)
        if not faults:
            return self.mapper(record), found

        news = [fault for fault in faults if fault.finding.rule not in self._settled]
        errors = [fault for fault in news if fault.finding.severity == "error"]
        found.kept += [fault.finding for fault in news if fault.finding.severity != "error"]
        # A custom mapper may mend these errors. Only a crash, or its output, shows that it did not.
        certain = errors if is_stock(self.mapper) else []
        dropped = self._droppable(certain)
        found.kept += [fault.finding for fault in certain if not self._droppable([fault])]
        pristine = copy.deepcopy(record)
        try:
            sample = self.mapper(_without(record, dropped))
        except Exception:
            fatal = [
                each for each in faults if each.finding.severity == "error" or each.finding.rule == BOX_NOT_FINITE.id
            ]
            if len(fatal := self._droppable(fatal)) <= len(dropped):
                raise
            dropped, sample = fatal, self.mapper(_without(pristine, fatal))
        found.dropped = [fault.finding for fault in dropped]
        found.kept = [finding for finding in found.kept if finding not in found.dropped]
        return sample, found

    def _droppable(self, faults: Sequence[Fault]) -> list[Fault]:
        settings = self._config.settings if self._config else Settings()
        return [fault for fault in faults if settings.may_act_on(fault.finding)]

    def _check_record(self, record: Any) -> list[Fault]:
        if is_plainly_sound(record, self._head.count if self._head else math.inf):
            return []
        if not is_record(record) or not record.get("annotations"):
            return []
        terms = self._config.terms if self._config else YACS
        return find_faults(table_from_records([record], masks=False, name="a record", terms=terms), self._head)

    def _judge_pool(self, record: Any) -> list[Finding]:
        """Where no pre-flight saw the dataset."""
        if not self._pool.is_open or not is_record(record) or not record.get("annotations"):
            return []
        return self._pool.add([copy.deepcopy(record)], self._judge_format)

    def _judge_format(self, records: Sequence[Any]) -> list[Finding] | None:
        if len(records) & (len(records) - 1):  # on the first 1, 2, 4... only
            return None
        for fault in check_boxes(table_from_records(records, name="the records so far")):
            if fault.verdict:
                self._settled |= GEOMETRY_RULES
                return [fault.finding] if is_stock(self.mapper) or confirm_format(fault, records, self.mapper) else []
        return None

    def _checked(self, what: str, check: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        if self._broken:
            return []
        try:
            return check(*arguments)
        except Exception as error:
            self._broken = True
            terminal.show([check_broke(what, error)])
            return []


def _without(record: Mapping[str, Any], faults: Sequence[Fault]) -> Any:
    if not faults:
        return record
    gone = set(np.concatenate([fault.table.position[fault.rows] for fault in faults]).tolist())
    return {**record, "annotations": [each for index, each in enumerate(record["annotations"]) if index not in gone]}


def spread_over(records: Sequence[Any] | None) -> list[Any]:
    if records is None:
        return []
    return [records[index] for index in range(0, len(records), 1 + len(records) // _MOST_FROM_A_LIST)]


class FallbackRecords:
    """Records that may stand in for one whose image cannot be read.

    They take turns, so that no random state moves and no image is trained on much more than the others.
    """

    def __init__(self, records: Sequence[Any] = ()) -> None:
        self._records, self._is_stream, self._turn = list(records), not records, 0

    def offer(self, record: Any) -> None:
        if self._is_stream and len(self._records) < _MOST_FROM_A_STREAM:
            self._is_stream = False
            with suppress(Exception):  # a record that cannot be copied is no fallback
                self._records.append(copy.deepcopy(record))
                self._is_stream = True

    def in_turn(self) -> Iterator[Any]:
        for _ in self._records:
            self._turn += 1
            yield copy.deepcopy(self._records[self._turn % len(self._records)])
