"""Reads findings logs that may be long, torn, and shared by several runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from d2_ddp_guard.core import Finding, counted, render

_MOST_BYTES_IN_ALL, _FEWEST_BYTES_EACH, _MOST_BYTES_EACH = 32 << 20, 128 << 10, 8 << 20
_OPENING = b'{"schema"'


@dataclass
class Log:
    earlier: list[Finding] = field(default_factory=list)
    latest: list[Finding] = field(default_factory=list)
    written: float = 0.0

    def leave_behind(self, count: int) -> None:
        """The first `count` of the latest findings turn out to be an earlier run's."""
        self.earlier, self.latest = self.earlier + self.latest[:count], self.latest[count:]


def checked_finding(stored: Any) -> Finding | None:
    """None unless every field has its type, so that whatever is done with it later works."""
    try:
        Finding.from_json(stored)
        finding = msgspec.convert(stored, Finding)
        render([finding])
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, msgspec.MsgspecError):
        return None
    return finding


def read_logs(paths: Mapping[int, Path], starts: Mapping[int, int], problems: list[str]) -> dict[int, Log]:
    """`starts` says, by rank, at which byte the latest run began. What cannot be read is added to `problems`."""
    most = min(max(_MOST_BYTES_IN_ALL // max(len(paths), 1), _FEWEST_BYTES_EACH), _MOST_BYTES_EACH)
    parsed: dict[bytes, Finding | None] = {}  # most lines are the same on every rank
    logs = {}
    for rank, path in paths.items():
        try:
            logs[rank] = _read_log(path, starts.get(rank, 0), most, parsed, problems)
        except OSError as error:
            problems.append(f"cannot read {path}: {error.strerror or error}")
    return logs


def _read_log(path: Path, start: int, most: int, parsed: dict[bytes, Finding | None], problems: list[str]) -> Log:
    if not path.is_file():
        raise OSError("it is not a regular file")
    about = path.stat()
    skipped = max(0, about.st_size - most)
    with open(path, "rb") as file:
        file.seek(skipped)
        if skipped:
            skipped += len(file.readline(most))
            problems.append(f"{path} is long, so only its last {most >> 10:,} KiB were read")
        data = file.read(most)
    boundary = max(0, start - skipped) if start <= about.st_size else 0  # or the log has been started afresh
    log, damaged = Log(written=about.st_mtime), 0
    for part, findings in ((data[:boundary], log.earlier), (data[boundary:], log.latest)):
        for line in filter(bytes.strip, part.split(b"\n")):
            if line not in parsed:
                parsed[line] = _parse(line)
            finding = parsed[line]
            if finding is None:
                damaged += 1
                finding = _parse(line[max(line.rfind(_OPENING), 0) :])  # a later run appends to a torn line
            if finding is not None:
                findings.append(finding)
    if damaged:
        problems.append(f"{path} has {counted(damaged, 'line')} cut off, damaged or from another release")
    return log


def _parse(line: bytes) -> Finding | None:
    try:
        return checked_finding(json.loads(line))
    except (ValueError, RecursionError):
        return None
