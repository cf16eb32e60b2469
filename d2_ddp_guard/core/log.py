"""The findings log: one JSON line a finding, one file a rank."""

import json
import os
from pathlib import Path

from d2_ddp_guard.core.finding import Finding


def log_path(output_dir: str | os.PathLike[str], rank: int) -> Path:
    return Path(output_dir, "guard", f"findings.rank{rank}.jsonl")


def append(path: Path, finding: Finding) -> None:
    """Add a whole line or nothing."""
    line = json.dumps(finding.to_json(), allow_nan=False).encode() + b"\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        size = file.tell()
        if file.write(line) != len(line):
            file.truncate(size)
            raise OSError(f"no room for {len(line)} more bytes")


def read(path: str | os.PathLike[str]) -> list[Finding]:
    findings = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            try:
                findings.append(Finding.from_json(json.loads(line)))
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"{path}, line {number}, is not a finding: {error}") from None
    return findings
