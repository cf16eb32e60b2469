"""Checks each record before detectron2 flips, clips or drops the evidence."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.data import DatasetMapper

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding, errors_in
from d2_ddp_guard.core.reporter import Reporter
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.core.unchecked import check_broke
from d2_ddp_guard.data.checks import find_faults
from d2_ddp_guard.data.fast_path import is_plainly_sound
from d2_ddp_guard.data.fault import Fault
from d2_ddp_guard.data.readers.records import is_record, table_from_records
from d2_ddp_guard.data.rules.boxes import BOX_NOT_FINITE, GEOMETRY_RULES, check_boxes
from d2_ddp_guard.data.rules.classes import Head
from d2_ddp_guard.integrations.d2.loading import crashes, samples
from d2_ddp_guard.integrations.d2.loading.confirm import confirm_format
from d2_ddp_guard.integrations.d2.loading.fallbacks import FallbackRecords
from d2_ddp_guard.integrations.d2.loading.reading import Slate

REMARKS_KEY = "_d2_guard"
"""Workers cannot report, so a sample with findings carries them to the hook under this key."""

# When no pre-flight saw the dataset, its format is judged on the first 1, 2, 4... records together.
_MOST_POOLED_RECORDS = 128


@dataclass
class SampleFindings:
    kept: list[Finding] = field(default_factory=list)
    """About objects that went on to the mapper."""
    dropped: list[Finding] = field(default_factory=list)
    replaced: list[Finding] = field(default_factory=list)
    """About the image in whose place this sample stands."""


@dataclass(frozen=True)
class MapperConfig:
    """What the hook tells the mapper that it installs."""

    settings: Settings
    head: Head | None
    slate: Slate
    settled: frozenset[str] | None
    """The rules that the pre-flight has reported or dismissed. None if it could not read the records."""
    spares: Sequence[Any] = ()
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
        self._briefing: MapperConfig | None = None
        self._settled: frozenset[str] = frozenset()
        self._pool: list[Any] | None = []
        self._reporter: Reporter | None = None
        self._spares = FallbackRecords()
        self._broken = False

    def brief(self, briefing: MapperConfig) -> "GuardedMapper":
        self._briefing, self._head = briefing, briefing.head
        self._spares = FallbackRecords(briefing.spares)
        if briefing.settled is not None:
            self._settled, self._pool = briefing.settled, None
        return self

    def __call__(self, record: Any) -> Any:
        if self._briefing is None:
            return self._call_alone(record)
        name = record.get("file_name") if isinstance(record, Mapping) else None
        self._briefing.slate.now_reading(name)
        self._spares.offer(record)
        try:
            sample, remarks = self._map(record)
        except Exception as error:
            replacement = self._replace(record, error, self._briefing.settings)
            if replacement is None:
                self._briefing.slate.failed_on(name)
                raise
            sample, remarks = replacement
        self._briefing.slate.now_reading(None)
        # The hook checks the sample itself, as the model will get it.
        if (remarks.kept or remarks.dropped or remarks.replaced) and isinstance(sample, dict):
            sample = copy.copy(sample)
            sample[REMARKS_KEY] = remarks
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
        for spare in self._spares.in_turn():
            with suppress(Exception):  # its image may be bad as well
                sample, remarks = self._map(spare)
                if isinstance(sample, dict):
                    remarks.replaced.append(cause)
                    return sample, remarks
        return None

    def _call_alone(self, record: Any) -> Any:
        sample, remarks = self._map(record)
        faults = self._checked("samples", samples.check_sample, sample, self._head)
        findings = [*remarks.dropped, *remarks.kept, *(fault.finding for fault in faults)]
        if errors := errors_in(findings):
            terminal.install_excepthook()
            raise GuardError(errors)
        for finding in findings:
            self._reporter = self._reporter or Reporter()
            self._reporter.report_recurring(finding)
        unsafe = [fault for fault in faults if samples.is_unsafe(fault)]
        return samples.without_objects(sample, unsafe) if unsafe else sample

    def _map(self, record: Any) -> tuple[Any, SampleFindings]:
        remarks = SampleFindings(kept=self._checked("records", self._judge_pool, record))
        faults = self._checked("records", self._check_record, record)
        if not faults:
            return self.mapper(record), remarks

        news = [fault for fault in faults if fault.finding.rule not in self._settled]
        errors = [fault for fault in news if fault.finding.severity == "error"]
        remarks.kept += [fault.finding for fault in news if fault.finding.severity != "error"]
        # A custom mapper may mend these errors. Only a crash, or its output, shows that it did not.
        dropped = self._droppable(errors) if is_stock(self.mapper) else []
        if is_stock(self.mapper):
            remarks.kept += [fault.finding for fault in errors if not self._droppable([fault])]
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
        remarks.dropped = [fault.finding for fault in dropped]
        remarks.kept = [finding for finding in remarks.kept if finding not in remarks.dropped]
        return sample, remarks

    def _droppable(self, faults: Sequence[Fault]) -> list[Fault]:
        settings = self._briefing.settings if self._briefing else Settings()
        return [fault for fault in faults if settings.may_act_on(fault.finding)]

    def _check_record(self, record: Any) -> list[Fault]:
        if is_plainly_sound(record, self._head.count if self._head else math.inf):
            return []
        if not is_record(record) or not record.get("annotations"):
            return []
        return find_faults(table_from_records([record], masks=False, name="a record"), self._head)

    def _judge_pool(self, record: Any) -> list[Finding]:
        if self._pool is None or not is_record(record) or not record.get("annotations"):
            return []
        pool = self._pool
        pool.append(copy.deepcopy(record))
        if len(pool) >= _MOST_POOLED_RECORDS:
            self._pool = None
        if len(pool) & (len(pool) - 1):
            return []
        for fault in check_boxes(table_from_records(pool, name="the records so far")):
            if fault.verdict:
                self._settled, self._pool = self._settled | GEOMETRY_RULES, None
                if is_stock(self.mapper) or confirm_format(fault, pool, self.mapper):
                    return [fault.finding]
        return []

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
