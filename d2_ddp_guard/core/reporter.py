"""Where findings go: the terminal and the findings log, without repeating themselves."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from d2_ddp_guard.core import log, terminal
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.unchecked import not_checked


@dataclass
class _Recurrence:
    latest: Finding
    on_every_rank: bool
    times: int = 0
    count: int = 0
    times_when_reported: int = 0


class Reporter:
    """One rank's output. Called from the main thread and from the watchdog."""

    def __init__(self, output_dir: str | os.PathLike[str] | None = None, rank: int = 0) -> None:
        self.findings: list[Finding] = []
        self.reword: Callable[[Finding], Finding] = lambda finding: finding
        """An adapter whose config has other keys than the rules name puts its own in."""
        self._rank = rank
        self.output_dir = Path(output_dir).absolute() if output_dir and "://" not in os.fspath(output_dir) else None
        self._path = log.log_path(self.output_dir, rank) if self.output_dir else None
        self._pencilled_from: int | None = None
        self._recurrences: dict[Hashable, _Recurrence] = {}
        self._lock = threading.RLock()

    def report(self, finding: Finding, *, on_every_rank: bool = False) -> None:
        """Log and print `finding`. One that every rank reports is printed by rank 0 alone."""
        finding = self.reword(finding)
        if finding in self.findings:
            return
        self.record([finding])
        if self._rank == 0 or not on_every_rank:
            terminal.show([finding])

    def report_recurring(self, finding: Finding, key: Hashable = None, *, on_every_rank: bool = False) -> None:
        """Report the 1st, 10th, 100th... time, so that a fault in every step cannot fill the disk."""
        with self._lock:
            seen = self._recurrences.setdefault((finding.rule, key), _Recurrence(finding, on_every_rank))
            seen.latest, seen.times, seen.count = finding, seen.times + 1, seen.count + finding.count
            if seen.times >= 10 * seen.times_when_reported:
                self._report_total(seen)

    def report_totals(self) -> None:
        with self._lock:
            for seen in self._recurrences.values():
                if seen.times > seen.times_when_reported:
                    self._report_total(seen)

    def pencil_in(self, findings: Sequence[Finding]) -> None:
        """Log `findings` until the next ones take their place, in case the process dies first."""
        with self._lock, suppress(OSError):
            if self._path:
                self._pencilled_from = self._path.stat().st_size if self._path.exists() else 0
                for finding in findings:
                    log.append(self._path, finding)

    def record(self, findings: Sequence[Finding]) -> None:
        """Log without printing. A log that cannot be written never hides a finding."""
        with self._lock:
            self.findings += findings
            size, self._pencilled_from = self._pencilled_from, None
            if self._path and size is not None:
                with suppress(OSError):
                    os.truncate(self._path, size)
            for finding in findings:
                if self._path is None:
                    return
                try:
                    log.append(self._path, finding)
                except OSError as error:
                    terminal.show([not_checked("the findings log", f"cannot write {self._path}: {error}")])
                    self._path = None

    def _report_total(self, seen: _Recurrence) -> None:
        seen.times_when_reported = seen.times
        total = [f"seen {seen.times:,} times so far, {seen.count:,} in all"] if seen.times > 1 else []
        finding = replace(seen.latest, count=seen.count, evidence=[*seen.latest.evidence, *total])
        self.report(finding, on_every_rank=seen.on_every_rank)
