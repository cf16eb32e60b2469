"""One guarded run, as one rank sees it: report, vote, stop together, leave together."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from d2_ddp_guard.core import terminal
from d2_ddp_guard.core.error import GuardError
from d2_ddp_guard.core.finding import Finding, errors_in, worst_first
from d2_ddp_guard.core.reporter import Reporter
from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.core.unchecked import check_broke
from d2_ddp_guard.dist.comm import Comm
from d2_ddp_guard.dist.exits import GRACE, Exit, wait_until
from d2_ddp_guard.dist.inquest import Examiner, hold_inquest
from d2_ddp_guard.dist.progress import Phase, Progress
from d2_ddp_guard.dist.rules import failures
from d2_ddp_guard.dist.signals import exception_for, signal_behind
from d2_ddp_guard.dist.stalls import StallDetector, ranks_past
from d2_ddp_guard.dist.stop import Stop
from d2_ddp_guard.dist.store import ControlStore, StopCause, StoreLost
from d2_ddp_guard.dist.watchdog import Watchdog

T = TypeVar("T")

# A rank that stops still votes if it can, which leaves no collective in flight.
_SECONDS_FOR_A_LAST_VOTE = 1.0
_SECONDS_BETWEEN_LOOKS = 2.0


class Job:
    """Built on all ranks together, and used by the main thread."""

    def __init__(self, settings: Settings, output_dir: Any = None, process_group: Any = None) -> None:
        self.settings = settings
        self.ranks = Comm.of(process_group)
        self.reporter = Reporter(output_dir, self.ranks.rank)
        self.output_dir = self.reporter.output_dir
        self.progress = Progress()
        self.examiner: Examiner | None = None
        """Looks into an error that this rank finds during training, before the job stops."""
        self.on_end: Callable[[bool], None] = lambda finished: None
        """Called once, from any thread."""
        self.closed = False
        self._broken: set[str] = set()
        self._pid = os.getpid()
        self._board = ControlStore(self.ranks.new_store()) if self.ranks.size > 1 else None
        self._exit = Exit(self.ranks)
        self._stop = Stop(self.ranks, self._board, self.reporter, self.progress)
        self._stop.on_ending = partial(self._end, finished=False)
        roll_call = StallDetector(self.ranks, settings, self.reporter, self.progress)
        self._watchdog = Watchdog(self.ranks, self._board, self._stop, self.progress, roll_call, self._exit)
        self.ranks.while_waiting = lambda: self.obey(after=_SECONDS_FOR_A_LAST_VOTE)
        atexit.register(self._at_exit)
        if self._board:
            terminal.install_excepthook()
            terminal.uncaught_handlers.append(self.fail)

    def report(self, findings: Sequence[Finding], *, on_every_rank: bool = False) -> None:
        """Apply the user's policy, report, and stop the job if an error remains."""
        if errors := self.report_all_but_errors(findings, on_every_rank=on_every_rank):
            self.stop(errors)

    def report_all_but_errors(self, findings: Sequence[Finding], *, on_every_rank: bool = False) -> list[Finding]:
        judged = worst_first(self.settings.apply_policy(findings))
        for finding in judged:
            if finding.severity != "error":
                self.reporter.report(finding, on_every_rank=on_every_rank)
        return errors_in(judged)

    def check(self, what: str, function: Callable[..., T], *arguments: Any) -> T | None:
        """Run one of the guard's own checks. If it breaks, it is reported and turned off; training goes on."""
        if what in self._broken:
            return None
        try:
            return function(*arguments)
        except GuardError:
            raise
        except Exception as error:
            self._broken.add(what)
            self.report([check_broke(what, error)])
            return None

    def agree(self, findings: Sequence[Finding]) -> None:
        """Collective: report what all ranks have found alike, and stop on every rank if an error remains."""
        self.vote(self.report_all_but_errors(findings, on_every_rank=True))

    def vote(self, errors: Sequence[Finding] = (), ballot: Any = ()) -> NDArray[np.int64]:
        """Collective: stop here on every rank if any has `errors`, or return the tally of `ballot`."""
        if errors:
            self._propose(errors)
        stopping = np.array([self._stop.ending is not None], dtype=np.int64)
        tally = self.ranks.vote(np.concatenate([stopping, np.asarray(ballot, dtype=np.int64)])).result()
        if tally[0]:
            wait_until(self._stop.look, GRACE)
            self.obey()
        return tally[1:]

    def stop(self, errors: Sequence[Finding]) -> NoReturn:
        """End the job from this rank, wherever the others are."""
        self._propose(errors)
        raise self._take()

    def obey(self, after: float = 0.0) -> None:
        """Raise the job's stop, if there is one."""
        if self._stop.ending and self._stop.age >= after:
            raise self._take()

    @contextmanager
    def unless_overtaken(self, complain: Callable[[list[int]], None]) -> Iterator[None]:
        """Around a collective that other ranks may have skipped: `complain` gets those that are further on."""
        board, progress, usual = self._board, self.progress, self.ranks.while_waiting
        next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

        def look() -> None:
            nonlocal next_look
            usual()
            if board and progress.in_step and time.monotonic() >= next_look and not self.closed:
                next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
                with suppress(StoreLost):
                    if ahead := ranks_past(board, self.ranks, [progress.steps, int(progress.phase)]):
                        complain(ahead)

        self.ranks.while_waiting = look
        try:
            yield
        finally:
            self.ranks.while_waiting = usual

    def fail(self, error: BaseException, images: Sequence[Mapping[str, Any]] = ()) -> BaseException:
        """`error` is ending training on this rank. Tell the others, and return what to raise."""
        if self.closed:
            return error
        if isinstance(error, SystemExit) and not error.code:
            self.close(wait=False)
            return error
        if number := signal_behind(error):
            # A launcher sends SIGTERM when a rank has died, and then that death is the cause.
            ending = self._stop.look() or self._stop.propose(StopCause(signal=number))
            return self._take(None if ending.findings else error)
        if isinstance(error, GuardError) and error.findings:
            self._propose(error.findings)
            return self._take()
        if self._board and failures.is_symptom(error) and wait_until(partial(self._stop.look, cut_off=True), 1.0):
            return self._take()
        progress = self.progress
        if progress.left_in_forward:
            progress.enter(Phase.FORWARD)
        phase = None if progress.phase is Phase.IDLE else progress.phase_name
        finding = failures.raised(error, self.ranks.rank, phase, progress.iteration, images)
        if progress.in_step:
            self._propose([finding])
        else:
            self._stop.propose(StopCause([finding], catchable=True))
        # The user's own exception stays what it was: their code may be waiting to catch it.
        return self._take(error)

    @contextmanager
    def brief_farewell(self) -> Iterator[None]:
        """Around the user's clean-up after a stop, which may wait for ranks that have gone."""
        ending = self._stop.ending
        with self._exit.within(2 * GRACE, ending) if self._board and ending and not ending.catchable else nullcontext():
            yield

    def close(self, *, wait: bool = True) -> None:
        """This rank is done. With `wait` it stays until all are, and shares a failure that comes late."""
        if self.closed:
            return
        self.progress.enter(Phase.IDLE)
        self.progress.finished = True
        if self._board:
            with suppress(StoreLost):
                self._board.leave(self.ranks.rank, self.progress.steps, self.progress.voted)
                if wait:
                    self._wait_for_the_others(self._board)
        if wait:
            self.obey()
        self.reporter.report_totals()
        self._end(finished=True)
        self._shut_down()
        if self._board and self.ranks.rank == self.ranks.members[0]:
            self._outlive_listeners(self._board)

    def _propose(self, errors: Sequence[Finding]) -> None:
        errors = [self.reporter.reword(each) for each in errors]
        if self.examiner and self.progress.steps and not self._stop.ending:
            hold_inquest(list(errors), self.examiner, self._stop, self._board)
        else:
            self._stop.propose(StopCause(list(errors)))

    def _end(self, *, finished: bool) -> None:
        on_end, self.on_end = self.on_end, lambda finished: None
        with suppress(Exception):  # nothing may come between a stop and its cause
            on_end(finished)

    def _wait_for_the_others(self, board: ControlStore) -> None:
        pause = 0.02
        while board.news().left < self.ranks.size and not wait_until(lambda: self._stop.ending, pause):
            pause = min(2 * pause, 1.0)

    def _outlive_listeners(self, board: ControlStore) -> None:
        """This process may serve the store: its exit must not look like a crash to those still listening."""
        with suppress(StoreLost):
            board.announce_host_leaves()
            wait_until(lambda: board.count("hung-up") >= self.ranks.size, GRACE)

    def _take(self, error: BaseException | None = None) -> BaseException:
        """The exception with which the main thread carries out the stop."""
        ending = self._stop.ending
        assert ending
        if not self._stop.taken:
            self._stop.taken = True
            if self.examiner:
                self.examiner.undo(ending.findings)
            self._stop.linger()
            self._shut_down()
            self.ranks.retire()
        if error is None:
            error = GuardError(ending.findings) if ending.signal is None else exception_for(ending.signal)
        if ending.findings or self._board:
            terminal.set_last_words(error, partial(self._last_words, ending))
        return error

    def _last_words(self, ending: StopCause) -> None:
        self._stop.announce_uncaught()
        self._exit.after_unwinding(ending)

    def _shut_down(self) -> None:
        self.closed, self.examiner = True, None
        self.ranks.while_waiting = lambda: None
        atexit.unregister(self._at_exit)
        if self.fail in terminal.uncaught_handlers:
            terminal.uncaught_handlers.remove(self.fail)
        self._watchdog.close()

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        # Python keeps an uncaught exception here, even if another library has taken our excepthook.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        if number := self._watchdog.signal_handled:
            uncaught = exception_for(number)
        if uncaught and self._board:
            self.fail(uncaught)
        elif not self._stop.ending:
            if uncaught:
                self._end(finished=False)
            self.close(wait=False)
        if self._stop.ending:
            self._stop.linger()
            self._exit.now(self._stop.ending)
