"""Starts ranks: on GPUs over NCCL, on CPUs over gloo, or under torchrun."""

import math
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from d2_ddp_guard.core import GuardError
from d2_ddp_guard.distributed.rules import failures
from d2_ddp_guard.distributed.rules.devices import check_gpu_count
from d2_ddp_guard.distributed.rules.stalls import RANK_STALLED
from d2_ddp_guard.distributed.stopping import exits
from d2_ddp_guard.distributed.stopping.state_machine import StopCause
from d2_ddp_guard.runtime import process, signals, threads
from d2_ddp_guard.runtime.symptoms import is_symptom

# Once a rank has failed, the other guarded ranks exit by themselves within this time.
_SECONDS_TO_FOLLOW = exits.GRACE + 2.5
# Time for a rank that handles SIGTERM to save a checkpoint. torch's launchers allow the same.
_SECONDS_TO_SAVE = 30.0


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def ranks_on_this_machine(asked: int) -> int:
    """Returns torchrun's number of ranks on this machine, or `asked` if torchrun did not start this process."""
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
    """Calls `main` on every rank, inside a process group if there are several ranks.

    Under torchrun, this process is already a rank, and torchrun's counts override the arguments. Otherwise one child
    process is spawned for each rank of this machine.
    """
    backend = (backend or ("nccl" if torch.cuda.is_available() else "gloo")).lower()
    per_machine = ranks_on_this_machine(per_machine)
    world_size = int(os.environ["WORLD_SIZE"]) if under_torchrun() else machines * per_machine
    if world_size <= 1:
        main()
        return
    if backend == "nccl" and (errors := check_gpu_count(per_machine, torch.cuda.device_count())):
        raise process.guard_error(errors)
    run = partial(_run_rank, main, per_machine, backend=backend, timeout=timeout, world_size=world_size)
    if under_torchrun():
        run(int(os.environ["LOCAL_RANK"]), rank=int(os.environ["RANK"]), init_method="env://")
    else:
        ranks = range(machine_rank * per_machine, (machine_rank + 1) * per_machine)
        _Launcher().spawn(partial(run, init_method=_resolve(url, machines, machine_rank)), ranks)


def _run_rank(main: Callable[[], object], per_machine: int, local_rank: int, **group: Any) -> None:
    """Sets up one rank's device or thread count and its process group, then calls `main`."""
    if group["backend"] == "nccl":
        torch.cuda.set_device(local_rank)
    elif "OMP_NUM_THREADS" not in os.environ:  # ranks that each take every core slow each other down
        torch.set_num_threads(max(1, torch.get_num_threads() // per_machine))
    if not dist.is_initialized():
        dist.init_process_group(**group)
    main()


def _resolve(url: str | None, machines: int, machine_rank: int) -> str:
    """Returns the `init_method` for `init_process_group`. On one machine with no address given, picks a free port."""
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


class _Launcher:
    """Spawns and supervises the ranks of one machine, and turns their failures into one exception in the parent."""

    def __init__(self) -> None:
        self._children: dict[int, Any] = {}
        self._pipes: dict[int, Any] = {}
        """A pipe to each rank, which carries its exit message.

        The rank exits when its pipe is closed, which also happens if this process is killed.
        """
        self._messages: list[tuple[Any, ...]] = []

    def spawn(self, worker: Callable[..., None], ranks: range) -> None:
        """Calls `worker(local_rank, rank=rank)` in a child process for each of `ranks`, and waits for them.

        If a rank fails, raises one exception for all of them. The children do not print the cause themselves.
        """
        context = multiprocessing.get_context("spawn")
        with signals.signals_raised():
            try:
                for local_rank, rank in enumerate(ranks):
                    ours, theirs = context.Pipe()
                    child = context.Process(target=_child_main, args=(partial(worker, local_rank, rank=rank), theirs))
                    child.start()
                    theirs.close()
                    self._children[rank], self._pipes[rank] = child, ours
                if (first_failed := self._listen(until_failure=True)) is not None:
                    self._listen(1.0 if self._told("raised") else _SECONDS_TO_FOLLOW)
                    self._terminate()
                    self._listen(_SECONDS_TO_SAVE)
            except (KeyboardInterrupt, signals.Terminated) as interrupt:
                if isinstance(interrupt, signals.Terminated):  # Ctrl-C reaches the whole process group by itself
                    self._terminate()
                self._listen()  # they may save first; a second signal ends the wait
                if not self._cause():
                    raise process.silent(interrupt) from None
                first_failed = ranks[0]
            finally:
                self._end_all()
        if first_failed is not None:
            raise self._failure(first_failed, ranks.index(first_failed)) from None

    def _terminate(self) -> None:
        for child in self._children.values():
            child.terminate()

    def _listen(self, seconds: float = math.inf, *, until_failure: bool = False) -> int | None:
        """Collects exit messages until all children have exited, or `seconds` have passed.

        Returns the lowest rank that has exited with a failure, if any. With `until_failure`, returns as soon as there
        is one.
        """
        deadline, children = time.monotonic() + seconds, self._children
        while True:
            running = [rank for rank, child in children.items() if child.is_alive()]
            for rank, pipe in self._pipes.items():
                try:
                    while not pipe.closed and pipe.poll():
                        self._messages.append((rank, *pipe.recv()))
                except (EOFError, OSError):
                    pipe.close()
            failed = next((rank for rank, child in children.items() if rank not in running and child.exitcode), None)
            # Do not wait for a frozen rank once the others have reported it as stalled.
            cause = self._cause()
            absent = cause.absent if cause and cause.findings[0].rule == RANK_STALLED.id else []
            if (failed is not None and until_failure) or set(running) <= set(absent) or time.monotonic() >= deadline:
                return failed
            # A sentinel stays open while forked loader workers live, so exits are polled as well.
            pipes = [pipe for pipe in self._pipes.values() if not pipe.closed]
            wait(pipes + [children[rank].sentinel for rank in running], 0.2)

    def _end_all(self) -> None:
        """Closes the pipes, which makes the children exit, and kills any child that is still alive after a second."""
        for pipe in self._pipes.values():
            pipe.close()
        threads.wait_until(lambda: not any(child.is_alive() for child in self._children.values()), 1.0)
        for child in self._children.values():
            child.kill()
            threads.wait_until(lambda: not child.is_alive(), 5.0)  # noqa: B023

    def _told(self, kind: str) -> list[tuple[int, str]]:
        """Returns (rank, text) for each exit message of `kind`: "ended" for a stop, "raised" for a traceback."""
        return [(rank, text) for rank, its_kind, text in self._messages if its_kind == kind]

    def _cause(self) -> StopCause | None:
        """Returns the first stop cause with findings that a rank has sent, if any."""
        return next((cause for _, text in self._told("ended") if (cause := StopCause.decode(text)).findings), None)

    def _failure(self, rank: int, index: int) -> BaseException:
        """Returns the exception to raise in the parent for the failed `rank`, whose local rank is `index`."""
        raised, cause, failed = self._told("raised"), self._cause(), self._children[rank]
        # A rank that raised outside guarded code looks dead to the other ranks. Its traceback is the better cause.
        if cause and not any(each in cause.absent for each, _ in raised):
            finding = cause.findings[0]
            if finding.rule == failures.RANK_FAILED.id and cause.absent == [rank] and not finding.stack:
                exact = failures.died(cause.absent, finding.iteration, failed.exitcode)
                fix = finding.fix if finding.evidence and failed.exitcode == -signal.SIGKILL else exact.fix
                return process.guard_error([replace(finding, message=exact.message, fix=fix)])
            return process.guard_error(cause.findings)
        if failed.exitcode < 0 and -failed.exitcode not in (signal.SIGINT, signal.SIGTERM):
            name = signal.Signals(-failed.exitcode).name
            return ProcessExitedException(f"rank {rank} was killed by {name}", index, failed.pid, failed.exitcode, name)
        if raised:
            rank, text = next((each for each in raised if not is_symptom(RuntimeError(each[1]))), raised[0])
            return ProcessRaisedException(f"\n\n-- Rank {rank} ended with this exception:\n{text}", index, failed.pid)
        numbers = [StopCause.decode(text).signal for _, text in self._told("ended")] + [-failed.exitcode]
        if numbers[0] in (signal.SIGINT, signal.SIGTERM):
            return process.silent(signals.exception_for(numbers[0]))
        message = f"rank {rank} exited with status {failed.exitcode}"
        return ProcessExitedException(message, index, failed.pid, failed.exitcode)


def _child_main(worker: Callable[[], None], pipe: Any) -> None:
    """Runs `worker` in a spawned rank, and sends the parent its stop cause or traceback through `pipe`."""

    def tell(kind: str, text: str) -> None:
        with suppress(OSError):
            pipe.send((kind, text))

    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            pipe.recv()
        process.exit_now(1)

    exits.tell_launcher = lambda cause: tell("ended", cause.encode())
    threads.start_thread("lifeline", end_with_parent)
    try:
        worker()
    except BaseException as error:
        if isinstance(error, SystemExit) and not signals.signal_behind(error):
            raise
        process.end_job_with(error)
        if isinstance(error, GuardError) or signals.signal_behind(error):
            cause = StopCause(getattr(error, "findings", []), signals.signal_behind(error))
            tell("ended", cause.encode())
            process.exit_now(cause.exit_code)
        tell("raised", traceback.format_exc())
        sys.exit(1)
