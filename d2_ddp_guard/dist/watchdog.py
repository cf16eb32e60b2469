"""The threads that end a rank whose main thread cannot: it may be blocked in a collective for ever."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.unchecked import check_broke
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.exits import GRACE, Exit
from d2_ddp_guard.dist.progress import Progress
from d2_ddp_guard.dist.signals import Signals
from d2_ddp_guard.dist.stalls import StallDetector
from d2_ddp_guard.dist.stop import Stop
from d2_ddp_guard.dist.store import ControlStore, StopCause, StoreLost, poll_seconds

_TICK = 0.2
_PROBE_AFTER = 1.0
_STORE_SILENT_AFTER = 5.0


class Watchdog:
    """Two threads: one talks to the store, and one keeps time, because the store's host may freeze too."""

    def __init__(
        self,
        ranks: Comm,
        board: ControlStore | None,
        stop: Stop,
        progress: Progress,
        roll_call: StallDetector,
        exit: Exit,
    ) -> None:
        self._ranks, self._board, self._stop, self._progress = ranks, board, stop, progress
        self._roll_call, self._exit = roll_call, exit
        self._signals = Signals() if board else None
        self._closing = threading.Event()
        self._listening = board is not None
        self._store_silence = self._signal_age = 0.0
        self._last_tick = self._last_probe = time.monotonic()
        self._threads = [self._every(_TICK, self._keep_time)]
        if board:
            self._threads.append(self._every(poll_seconds(ranks.size), self._listen))

    @property
    def signal_handled(self) -> int | None:
        return self._signals.handled if self._signals else None

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(GRACE)
        if self._signals:
            self._signals.restore()
        self._hang_up()

    def _every(self, seconds: float, work: Callable[[], None]) -> threading.Thread:
        def loop() -> None:
            try:
                while not self._closing.wait(seconds):
                    work()
            except Exception as error:
                terminal.show([check_broke("the watchdog", error)])

        thread = threading.Thread(target=loop, name="d2-guard-watchdog", daemon=True)
        thread.start()
        return thread

    def _keep_time(self) -> None:
        now = time.monotonic()
        # Time for which the whole process was suspended does not count.
        elapsed, self._last_tick = min(now - self._last_tick, 5 * _TICK), now
        self._progress.observe(elapsed)
        self._store_silence += elapsed
        if self._stop.ending:
            # All ranks may be about to raise and catch the same exception, as early stopping does.
            may_follow = self._stop.may_be_caught and not self._progress.in_step and not self._progress.waiting
            if not (self._stop.taken or self.signal_handled or may_follow) and self._stop.age >= GRACE:
                self._exit.now(self._stop.ending)
        elif self._signals and (number := self._signals.stuck()):
            self._signal_age += elapsed
            if self._signal_age >= GRACE:  # the other thread should have passed it on by now
                self._stop.adopt(self._stop.standing or StopCause(signal=number), confirm=False)
        elif self._listening and self._store_silence >= _PROBE_AFTER and self._is_gone(self._ranks.members[0]):
            self._stop.blame_store_host()  # a child that it left behind holds the store's socket open
        elif self._stop.standing:
            self._stop.end_overdue_inquest()
        elif self._progress.overdue(self._roll_call.limit):
            self._judge_without_store()

    def _judge_without_store(self) -> None:
        if self._listening and self._store_silence < _STORE_SILENT_AFTER:
            return
        frozen_host = {self._ranks.members[0]: None} if self._listening else {}
        if ending := self._roll_call.judge({**frozen_host, self._ranks.rank: self._progress.status()}):
            self._stop.adopt(ending, confirm=False)

    def _listen(self) -> None:
        self._stop.look_for_uncaught()
        if self._board and self._listening and not self._stop.ending:
            try:
                self._poll(self._board)
            except StoreLost:
                self._stop.blame_store_host()
            self._store_silence = 0.0

    def _poll(self, board: ControlStore) -> None:
        news = board.news()
        self._stop.hear(news)
        if news.ended:
            self._stop.adopt(board.ending())
        elif self._signals and self._signal_age > _TICK and (number := self._signals.stuck()):
            # A launcher sends SIGTERM when a rank has died, and then that death is the cause.
            self._stop.look() or self._stop.propose(StopCause(signal=number))
        elif news.left and self._stop.look_for_leaver():
            return
        elif news.host_left:
            self._hang_up()
            board.disconnect()
        elif not news.standing and (ending := self._roll_call.poll(board, news)):
            self._stop.propose(ending)
        elif not news.left and self._next_rank_is_gone():
            self._stop.look()

    def _next_rank_is_gone(self) -> bool:
        """Each rank watches one other."""
        members = self._ranks.members
        return self._is_gone(members[(members.index(self._ranks.rank) + 1) % len(members)])

    def _is_gone(self, rank: int) -> bool:
        """Probes only while this rank is itself held up, and not too often."""
        now = time.monotonic()
        if rank == self._ranks.rank or min(self._progress.unmoved, now - self._last_probe) < _PROBE_AFTER:
            return False
        self._last_probe = now
        return self._ranks.is_gone(rank)

    def _hang_up(self) -> None:
        """Tell the store's host that it need not stay for this rank."""
        if self._board and self._listening:
            self._listening = False
            if not self._stop.ending:
                with suppress(StoreLost):
                    self._board.count("hung-up", 1)
