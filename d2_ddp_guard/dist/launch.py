"""Starts ranks: on GPUs over NCCL, on CPUs over gloo, or under torchrun."""

import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.dist import exits, process
from d2_ddp_guard.dist.rules import failures
from d2_ddp_guard.dist.rules.devices import check_gpu_count
from d2_ddp_guard.dist.stop import StopCause

# Once a rank has ended badly, guarded ones follow by themselves within this time.
_SECONDS_TO_FOLLOW = exits.GRACE + 2.5
# For a rank that handles SIGTERM. torch's launchers give it as long.
_SECONDS_TO_SAVE = 30.0


@dataclass(frozen=True)
class _Plan:
    main: Callable[[], object]
    ranks: range
    """Those of this machine."""
    world_size: int
    backend: str
    url: str
    timeout: timedelta

    def run(self, local_rank: int) -> None:
        if self.backend == "nccl":
            torch.cuda.set_device(local_rank)
        elif "OMP_NUM_THREADS" not in os.environ:  # ranks that each take every core slow each other down
            torch.set_num_threads(max(1, torch.get_num_threads() // len(self.ranks)))
        if not dist.is_initialized():
            rank = self.ranks[local_rank]
            dist.init_process_group(self.backend, self.url, self.timeout, world_size=self.world_size, rank=rank)
        self.main()


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def ranks_on_this_machine(asked: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun() else asked


def run_on_ranks(
    main: Callable[[], object],
    per_machine: int,
    *,
    machines: int = 1,
    machine_rank: int = 0,
    url: str | None = None,
    timeout: timedelta,
    backend: str | None = None,
) -> None:
    """Call `main` on every rank, inside a process group if there are several. torchrun's counts win over these."""
    backend = (backend or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
    per_machine = ranks_on_this_machine(per_machine)
    world_size = int(os.environ["WORLD_SIZE"]) if under_torchrun() else machines * per_machine
    if world_size <= 1:
        main()
        return
    if backend == "nccl" and (errors := check_gpu_count(per_machine, torch.cuda.device_count())):
        raise process.guard_error(errors)
    if under_torchrun():
        local_rank = int(os.environ["LOCAL_RANK"])
        first = int(os.environ["RANK"]) - local_rank
        _Plan(main, range(first, first + per_machine), world_size, backend, "env://", timeout).run(local_rank)
    else:
        ranks = range(machine_rank * per_machine, (machine_rank + 1) * per_machine)
        plan = _Plan(main, ranks, world_size, backend, _resolve(url, machines, machine_rank), timeout)
        _spawn(plan.run, ranks)


def _resolve(url: str | None, machines: int, machine_rank: int) -> str:
    if not 0 <= machine_rank < machines:
        raise ValueError(f"the machine rank is {machine_rank}, but must be from 0 to {machines - 1}")
    if url is None and "MASTER_ADDR" in os.environ:
        return "env://"
    if url not in (None, "auto"):
        return str(url)
    if machines > 1:
        raise ValueError("several machines need a dist URL: tcp://FIRST_MACHINE:PORT, the same on all of them")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


@dataclass
class _Child:
    rank: int
    process: Any
    pipe: Any
    """Carries its exit message. It ends the rank when closed, which also happens if this process is killed."""
    listening: bool = True


def _spawn(worker: Callable[[int], None], ranks: range) -> None:
    """Call `worker(local_rank)` in a child for each of the global `ranks`, and speak for them when they stop."""
    context = multiprocessing.get_context("spawn")
    children: list[_Child] = []
    messages: list[tuple[int, str, str]] = []
    with process.signals_raised():
        try:
            for local_rank, rank in enumerate(ranks):
                ours, theirs = context.Pipe()
                child = context.Process(target=_child_main, args=(worker, local_rank, theirs))
                child.start()
                theirs.close()
                children.append(_Child(rank, child, ours))
            if first_failed := _listen(children, messages, until_failure=True):
                unguarded = any(kind == "raised" for _, kind, _ in messages)
                _listen(children, messages, seconds=1.0 if unguarded else _SECONDS_TO_FOLLOW)
                _terminate(children)
                _listen(children, messages, seconds=_SECONDS_TO_SAVE)
        except (KeyboardInterrupt, process.Terminated) as interrupt:
            if isinstance(interrupt, process.Terminated):  # Ctrl-C reaches the whole process group by itself
                _terminate(children)
            _listen(children, messages)  # they may save first; a second signal ends the wait
            if not _findings_in(messages):
                raise process.silent(interrupt) from None
            first_failed = children[0]
        finally:
            _end_all(children)
    if first_failed:
        raise _failure(first_failed, children, messages) from None


def _terminate(children: list[_Child]) -> None:
    for child in children:
        child.process.terminate()


def _listen(
    children: list[_Child], messages: list[Any], *, seconds: float | None = None, until_failure: bool = False
) -> _Child | None:
    """Collect exit messages until all children have exited, or time is up. Returns the first that failed."""
    deadline = None if seconds is None else time.monotonic() + seconds
    while True:
        running = [child for child in children if child.process.is_alive()]
        for child in children:
            _read_messages(child, messages)
        failed = next((child for child in children if child not in running and child.process.exitcode), None)
        # A frozen rank, once named, is not worth waiting for.
        absent = {rank for _, kind, text in messages if kind == "ended" for rank in StopCause.decode(text).absent}
        if (failed and until_failure) or all(child.rank in absent for child in running):
            return failed
        if deadline is not None and time.monotonic() >= deadline:
            return failed
        # A sentinel stays open while forked loader workers live, so exits are polled as well.
        wait([child.pipe for child in running if child.listening] + [child.process.sentinel for child in running], 0.2)


def _read_messages(child: _Child, messages: list[Any]) -> None:
    try:
        while child.listening and child.pipe.poll():
            messages.append((child.rank, *child.pipe.recv()))
    except (EOFError, OSError):
        child.listening = False


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.pipe.close()
    process.wait_until(lambda: not any(child.process.is_alive() for child in children), 1.0)
    for child in children:
        child.process.kill()
        process.wait_until(lambda: not child.process.is_alive(), 5.0)  # noqa: B023


def _findings_in(messages: list[Any]) -> StopCause | None:
    causes = (StopCause.decode(text) for _, kind, text in messages if kind == "ended")
    return next((cause for cause in causes if cause.findings), None)


def _failure(first_failed: _Child, children: list[_Child], messages: list[Any]) -> BaseException:
    raised = [(rank, text) for rank, kind, text in messages if kind == "raised"]
    cause = _findings_in(messages)
    # A rank that raised outside the guard's care looks dead to the others, but we know better.
    if cause and not any(rank in cause.absent for rank, _ in raised):
        finding = cause.findings[0]
        if finding.rule == failures.RANK_FAILED.id and cause.absent == [first_failed.rank] and not finding.stack:
            exact = failures.died(cause.absent, finding.iteration, first_failed.process.exitcode)
            return process.guard_error([replace(exact, evidence=finding.evidence)])
        return process.guard_error(cause.findings)
    failed, index = first_failed.process, children.index(first_failed)
    if failed.exitcode < 0 and -failed.exitcode not in (signal.SIGINT, signal.SIGTERM):
        name = signal.Signals(-failed.exitcode).name
        message = f"rank {first_failed.rank} was killed by {name}"
        return ProcessExitedException(message, index, failed.pid, failed.exitcode, name)
    if raised:
        rank, text = next((each for each in raised if not failures.is_symptom(RuntimeError(each[1]))), raised[0])
        return ProcessRaisedException(f"\n\n-- Rank {rank} ended with this exception:\n{text}", index, failed.pid)
    numbers = [StopCause.decode(text).signal for _, _, text in messages] + [-failed.exitcode]
    if numbers[0] in (signal.SIGINT, signal.SIGTERM):
        return process.silent(process.exception_for(numbers[0]))
    message = f"rank {first_failed.rank} exited with status {failed.exitcode}"
    return ProcessExitedException(message, index, failed.pid, failed.exitcode)


def _child_main(worker: Callable[[int], None], local_rank: int, pipe: Any) -> None:
    def tell(kind: str, text: str) -> None:
        with suppress(OSError):
            pipe.send((kind, text))

    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        process.exit_now(1)

    exits.tell_launcher = lambda cause: tell("ended", cause.encode())
    process.start_thread("lifeline", end_with_parent)
    try:
        worker(local_rank)
    except BaseException as error:
        if isinstance(error, SystemExit) and not process.signal_behind(error):
            raise
        process.end_job_with(error)
        if isinstance(error, GuardError) or process.signal_behind(error):
            cause = StopCause(getattr(error, "findings", []), process.signal_behind(error))
            tell("ended", cause.encode())
            process.exit_now(cause.exit_code)
        tell("raised", traceback.format_exc())
        sys.exit(1)
