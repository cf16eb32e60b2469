"""What the processes of a command tell `d2-guard run`, through files in a folder that lives as long as it does.

Each process appends its events to a file of its own. The files never outlive the command, so they carry no version.
"""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from d2_ddp_guard.core.finding import Finding

_VARIABLE = "D2_GUARD_RELAY"
_STARTED = time.time_ns()


class Kind(IntEnum):
    """The first three carry errors, and are ordered by how surely those ended the job."""

    ERROR = 0
    PROVISIONAL_ERROR = 1
    """The process was still looking for the error's cause."""
    RANK_CRASHED = 2
    """A rank ended on an exception for which the guard has no other finding."""
    SCRIPT_CRASHED = 3
    """A process that is no rank ended on an exception of its own."""
    WARNING = 4
    GUARDED = 5
    """A training has begun its first step under the guard."""
    UNGUARDED = 6
    """The guard has seen training that it does not check."""
    CAUGHT = 7
    """The process has gone on after its earlier errors."""


@dataclass(frozen=True)
class Event:
    kind: Kind
    time: int
    pid: int
    parent: int
    process_started: int
    text: str
    findings: list[Finding]


def variables_for(folder: str) -> dict[str, str]:
    """Returns the environment that makes a command report to `folder`, and to any `d2-guard run` further out."""
    return {_VARIABLE: os.pathsep.join([*_folders(), folder])}


def is_listening() -> bool:
    """True if this process runs under `d2-guard run`."""
    return bool(_folders())


def note(kind: Kind, findings: Sequence[Finding] = (), text: str = "") -> None:
    for folder in _folders():
        fields = [kind, time.time_ns(), os.getpid(), os.getppid(), _STARTED, text, [e.to_json() for e in findings]]
        # The folder is missing if this process has outlived the command, or runs on another machine.
        with suppress(OSError), open(Path(folder, f"{os.getpid()}.jsonl"), "ab", buffering=0) as file:
            file.write(json.dumps(fields).encode() + b"\n")


def read(folder: str) -> list[Event]:
    """Returns the events of all processes, the oldest first."""
    events = []
    for path in Path(folder).glob("*.jsonl"):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # the process was killed as it wrote, or the disk was full
                kind, at, pid, parent, started, text, stored = json.loads(line)
                events.append(Event(Kind(kind), at, pid, parent, started, text, [*map(Finding.from_json, stored)]))
    return sorted(events, key=lambda event: event.time)


def _folders() -> list[str]:
    return [each for each in os.environ.get(_VARIABLE, "").split(os.pathsep) if each]
