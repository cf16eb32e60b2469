"""One stop for the whole job: the first cause posted is the cause on every rank."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from d2_ddp_guard.core.reporter import Reporter
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.exits import wait_until
from d2_ddp_guard.dist.progress import Progress
from d2_ddp_guard.dist.rules import failures
from d2_ddp_guard.dist.store import ControlStore, News, StopCause, StoreLost, poll_seconds

_LONGEST_LINGER = 2.5


class Stop:
    """Shared by the main thread and the watchdog. `board` is None for a process that is alone."""

    def __init__(self, ranks: Comm, board: ControlStore | None, reporter: Reporter, progress: Progress) -> None:
        self.ending: StopCause | None = None
        self.taken = False
        """The main thread has raised it, so the watchdog need not end the process."""
        self.standing: StopCause | None = None
        """An error whose cause some rank is looking for. Whatever else ends the job now, this is why."""
        self.on_ending: Callable[[], None] = lambda: None
        self._since = self._stands_until = 0.0
        self._leaver: tuple[int, int, bool] | None = None
        self._uncaught = False
        self._ranks, self._board, self._reporter, self._progress = ranks, board, reporter, progress
        self._lock = threading.Lock()
        self.poll_seconds = poll_seconds(ranks.size)

    @property
    def age(self) -> float:
        return 0.0 if self.ending is None else time.monotonic() - self._since

    def stand(self, ending: StopCause, seconds: float) -> bool:
        """Whether this rank's error is the job's first."""
        self._reporter.pencil_in(ending.findings)
        with suppress(StoreLost):
            if self._board and not self._board.stand(ending, seconds):
                return False
        self._stands_until, self.standing = time.monotonic() + seconds, ending
        return True

    def hear(self, news: News) -> None:
        if self._board and news.standing and not self.standing:
            ending, seconds = self._board.standing()
            self._stands_until, self.standing = time.monotonic() + seconds, ending

    def end_overdue_inquest(self) -> None:
        """Each rank does so by its own clock, since the store may be frozen with the rank that serves it."""
        if self.standing and time.monotonic() >= self._stands_until:
            self.adopt(self.standing, confirm=False)

    def propose(self, ending: StopCause, *, final: bool = False) -> StopCause:
        """`final` marks the result of an inquest."""
        if self.ending is None and self._board:
            with suppress(StoreLost):
                self.hear(self._board.news())
                ending = self._board.propose(ending if final else self._or_standing(ending))
                final = True
        return self.adopt(ending if final else self._or_standing(ending))

    def _or_standing(self, ending: StopCause) -> StopCause:
        return StopCause(self.standing.findings, absent=ending.absent) if self.standing else ending

    def look(self, *, cut_off: bool = False) -> StopCause | None:
        """Ask the store now, and find a rank that died without a word."""
        if self.ending is None and self._board:
            # Probe first: a rank posts its cause before it exits, never after.
            gone = self._ranks.gone()
            try:
                news = self._board.news()
                if news.ended:
                    return self.adopt(self._board.ending())
                if news.left:
                    return self.look_for_leaver(cut_off=cut_off)
            except StoreLost:
                return self.look_for_leaver(cut_off=cut_off) if self._leaver else self.blame_store_host()
            if gone:
                return self.propose(StopCause([failures.died(gone, self._progress.iteration)], absent=gone))
        return self.ending

    def look_for_leaver(self, *, cut_off: bool = False) -> StopCause | None:
        """After some rank has finished: is this one in a step that the other will never join?
        `cut_off` says that a collective has already failed."""
        assert self._board
        rank, steps, voted = self._leaver = self._leaver or self._board.first_to_leave()
        if not (cut_off or self._progress.waits_for_one_that_left(steps, voted)):
            return None
        finding = failures.left_early(rank, steps - (not voted), self._progress.iteration)
        return self.propose(StopCause([finding], absent=[rank]))

    @property
    def may_be_caught(self) -> bool:
        return self.ending is not None and self.ending.catchable and not self._uncaught

    def announce_uncaught(self) -> None:
        """The exception behind a catchable ending has reached the top of this rank."""
        if self._board and self.may_be_caught and self.ending and self.ending.findings[0].rank == self._ranks.rank:
            with suppress(StoreLost):
                self._board.count("uncaught", 1)
                time.sleep(2.5 * self.poll_seconds)

    def look_for_uncaught(self) -> None:
        if self._board and self.may_be_caught and not self.taken:
            with suppress(StoreLost):
                self._uncaught = self._board.count("uncaught") > 0

    def blame_store_host(self) -> StopCause:
        host, iteration = self._ranks.members[0], self._progress.iteration
        if host != self._ranks.rank and wait_until(lambda: self._ranks.is_gone(host), 1.0):
            return self.adopt(self._or_standing(StopCause([failures.died([host], iteration)], absent=[host])))
        return self.adopt(self._or_standing(StopCause([failures.store_lost(iteration)])))

    def adopt(self, ending: StopCause, *, confirm: bool = True) -> StopCause:
        """Log the job's ending and confirm it, once."""
        with self._lock:
            if self.ending is not None:
                return self.ending
            self._reporter.report_totals()
            self._reporter.record(ending.findings)
            self.on_ending()
            self._since, self.ending = time.monotonic(), ending
        if confirm and self._board and self._ranks.rank not in ending.absent:
            with suppress(StoreLost):
                self._board.count("confirmed", 1)
        return ending

    def linger(self) -> None:
        """Stay until every rank has logged the cause: this one's exit may make a launcher kill the rest."""
        board, is_host = self._board, self._ranks.rank == self._ranks.members[0]
        if not board or not self.ending:
            return
        # Only the store's host can poll it safely now. For the others, two of the watchdogs' polls must do.
        if is_host:
            expected = self._ranks.size - len(self.ending.absent)
            with suppress(StoreLost):
                wait_until(lambda: board.count("confirmed") >= expected, _LONGEST_LINGER - self.age)
        else:
            time.sleep(max(0.0, 2.5 * self.poll_seconds - self.age))
