"""The checks that need a config or a model. Training and `d2-guard check` both run these."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from d2_ddp_guard.core import Finding, errors_in
from d2_ddp_guard.data import Fault, Requirements, Table
from d2_ddp_guard.data.checks import DatasetReport, counts_in_words, examine_training_data
from d2_ddp_guard.data.probing import Probing
from d2_ddp_guard.data.rules.box_format import BBOX_MODE_MISMATCH
from d2_ddp_guard.data.rules.boxes import BBOX_NORMALIZED, BOX_DEGENERATE, GEOMETRY_RULES
from d2_ddp_guard.data.rules.classes import NUM_CLASSES_TOO_LARGE
from d2_ddp_guard.data.summary import DatasetSummary, Observations, joined
from d2_ddp_guard.integrations.d2.preflight.anchor_fit import check_anchor_fit, upright_anchors_in
from d2_ddp_guard.stored.data import DataRecord, data_path, starting_now, write_data

_WARNINGS_A_MAPPER_MAY_MEND = (NUM_CLASSES_TOO_LARGE.id, BBOX_MODE_MISMATCH.id, BOX_DEGENERATE.id)


@dataclass
class Inspection(DatasetReport):
    settled: set[str] = field(default_factory=set)
    """Rules that were reported or dismissed, and that the mapper need not raise again."""
    observed: Observations = field(default_factory=Observations)

    def add_training_data(
        self,
        tables: Sequence[Table],
        requirements: Requirements,
        probing: Probing | None,
        comes_through: Callable[[Fault], bool | None] = lambda _: True,
    ) -> None:
        """`comes_through` says whether a fault survives the mapper: True, False, or None if it cannot tell."""
        examined = examine_training_data(tables, requirements, probing)
        self.summary = examined.summary
        self.not_checked += examined.not_checked
        self.observed.tables, self.observed.model_classes = (
            tables,
            requirements.head.count if requirements.head else None,
        )
        for fault in examined.faults:
            finding = fault.finding
            self.settled.add(finding.rule)
            if finding.rule in (BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id):
                self.settled |= GEOMETRY_RULES
            needs_proof = finding.severity == "error" or finding.rule in _WARNINGS_A_MAPPER_MAY_MEND
            answer = comes_through(fault) if needs_proof and (fault.rows.any() or fault.images) else True
            if answer is not False:
                self.findings.append(finding if answer else unconfirmed(finding, "mapper"))
                self.observed.faults.append(fault)

    def add_anchor_fit(self, model: torch.nn.Module, mapper: Any, tables: Sequence[Table]) -> None:
        has_anchors = any(hasattr(module, "anchor_generator") for module in model.modules())
        if not has_anchors or not any(map(len, tables)):
            return
        self.observed.anchors = upright_anchors_in(model)
        unsound = errors_in(self.findings) or self.settled & {BBOX_MODE_MISMATCH.id, BBOX_NORMALIZED.id}
        fit = "other faults come first" if unsound else check_anchor_fit(model, mapper, tables, self.observed)
        if isinstance(fit, str):
            self.not_checked.append(f"how the anchors fit the objects: {fit}")
        else:
            self.findings += fit

    def add_test_set(self, table: Table, findings: Sequence[Finding], not_checked: Sequence[str]) -> None:
        self.findings += findings
        self.not_checked += not_checked
        self.observed.test_sets.append((table, findings))

    def summarise(self) -> DatasetSummary:
        return self.observed.summarise(counts_in_words(self.summary) if self.summary else [], self.not_checked)


class DataFile:
    """Keeps guard/data.json for `d2-guard report`. Only the report needs it, so no failure here reaches training."""

    def __init__(self, output_dir: Path | None, ranks: int) -> None:
        """Writes at once: from here on, what the logs already hold is an earlier run's."""
        self._output_dir = output_dir
        self._record: DataRecord[DatasetSummary] | None = None
        if output_dir is not None:
            with _only_logged(output_dir):
                self._record = DataRecord(starting_now(output_dir, ranks))
                write_data(output_dir, self._record)

    def add(self, inspection: Inspection) -> None:
        """One of the training set replaces the summary, and one of the test sets adds to it."""
        if self._output_dir is None or self._record is None:
            return
        with _only_logged(self._output_dir):
            summary = inspection.summarise()
            self._record.summary = summary if inspection.summary else joined(self._record.summary, summary)
            write_data(self._output_dir, self._record)


@contextmanager
def _only_logged(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logging.getLogger("detectron2.guard").info(f"Could not write {data_path(output_dir)} for the report: {error!r}")


def unconfirmed(finding: Finding, part: str) -> Finding:
    doubt = f"your own {part} may correct this; the guard could not tell from its output"
    return replace(finding, severity="note", evidence=[*finding.evidence, doubt])
