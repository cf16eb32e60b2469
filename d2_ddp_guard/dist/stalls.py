"""Finds a stalled rank. Ranks say what they are doing only when one that has waited too long asks."""

import time
from dataclasses import asdict, replace

from d2_ddp_guard.core.reporter import Reporter
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.progress import Progress
from d2_ddp_guard.dist.rules.stalls import RANK_STALLED, Status, find_stall
from d2_ddp_guard.dist.store import ControlStore, News, StopCause

_ANSWER_WITHIN = 2.0
_MOST_SECONDS_BETWEEN_CALLS = 30.0


def ranks_past(board: ControlStore, ranks: Comm, position: list[int]) -> list[int]:
    """The ranks that have said they are beyond `position`. Asks them again, for the next call."""
    answers = {rank: board.read(f"status/{rank}") for rank in ranks.members}
    board.call_roll()
    return [rank for rank, answer in answers.items() if answer and answer[1]["position"] > position]


class StallDetector:
    """Used by the watchdog alone."""

    def __init__(self, ranks: Comm, settings: Settings, reporter: Reporter, progress: Progress) -> None:
        self._ranks, self._settings, self._reporter, self._progress = ranks, settings, reporter, progress
        limits = [limit for limit in (settings.report_after, settings.abort_after) if limit]
        self.limit = min(limits) if limits and RANK_STALLED.id not in settings.ignore else float("inf")
        self._interval = min(self.limit / 4, _MOST_SECONDS_BETWEEN_CALLS)
        self._answered, self._answered_at, self._said_patient = 0, 0.0, False
        self._called: tuple[int, float] | None = None
        self._reported: list[int | None] | None = None

    def poll(self, board: ControlStore, news: News) -> StopCause | None:
        now = time.monotonic()
        # Patience is posted unasked: scoring in native code, or a debugger, may freeze this thread next.
        if news.roll_calls != self._answered or self._progress.patient != self._said_patient:
            if news.roll_calls != self._answered:
                self._answered, self._answered_at = news.roll_calls, now
            status = self._progress.status()
            self._said_patient = status.patient
            board.post(f"status/{self._ranks.rank}", [self._answered, asdict(status)])
        if self._called:
            return self._collect(board, *self._called)
        if self._progress.overdue(self.limit) and now - self._answered_at >= self._interval:
            number = board.call_roll()
            if number == self._answered + 1:  # or another rank was quicker
                self._called = (number, now)
        return None

    def judge(self, statuses: dict[int, Status | None], board: ControlStore | None = None) -> StopCause | None:
        """Warn of a stall, or return the ending that it has earned."""
        finding, age = find_stall(statuses, self._progress.quiet) or (None, 0.0)
        if finding is None or age < self.limit:
            return None
        finding = self._reporter.reword(finding)
        fatal = 0 < self._settings.abort_after <= age
        findings = self._settings.apply_policy([replace(finding, severity="error" if fatal else "warning")])
        stall = StopCause(findings, absent=[rank for rank, status in statuses.items() if status is None])
        if findings[0].severity == "error":
            return stall
        # Callers take turns, so the one warning that a stall gets is noted where all can see it.
        identity = [finding.rank, finding.iteration]
        if identity != (board.read("stall") if board else self._reported):
            self._reporter.report_recurring(findings[0])
            self._reported = identity
            if board:
                board.post("stall", identity)
        return None

    def _collect(self, board: ControlStore, number: int, since: float) -> StopCause | None:
        if self._answered < number:
            return None
        statuses: dict[int, Status | None] = {}
        for rank in self._ranks.members:
            answered, fields = board.read(f"status/{rank}") or (0, None)
            statuses[rank] = Status(**fields) if fields and (answered >= number or fields["patient"]) else None
            if statuses[rank] is None and time.monotonic() - since < _ANSWER_WITHIN:
                return None
        self._called = None
        return self.judge(statuses, board)
