"""Builds the replay commands that a page offers for pasting.

A run's folder may come from someone else, so no word of a stored command is copied into one. Quoting would not be
enough: `--import`, `--config-file` and `--build` run the code that they name.
"""

import os
import shlex
from dataclasses import dataclass
from itertools import pairwise

from d2_ddp_guard.core import Finding, command
from d2_ddp_guard.report.folder import StoredIncident

_PLACEHOLDERS = {
    "--config-file": "YOUR_CONFIG.py",
    "--import": "YOUR_MODULE",
    "--build": "FILE.py:FUNCTION_THAT_RETURNS_THE_MODEL",
}
_LONGEST_COMMAND = 4000


@dataclass(frozen=True)
class ReplayCommand:
    command: str
    named: list[str]
    """What the stored command has in place of the placeholders. It is shown as text."""


def replay_of(stored: StoredIncident) -> ReplayCommand:
    """Returns the command for where the incident is now, with a placeholder for each flag that the run advised."""
    advised = next((_words_of(cause) for cause in stored.causes if cause.replay), [])
    flags = [(flag, value) for flag, value in pairwise(advised) if flag in _PLACEHOLDERS]
    path = str(stored.path)
    words = [word for flag, _ in flags for word in (flag, _PLACEHOLDERS[flag])]
    named = [value for flag, value in flags if value != _PLACEHOLDERS[flag]]
    return ReplayCommand(command("replay", os.path.join(".", path) if path.startswith("-") else path, *words), named)


def incident_named_by(finding: Finding) -> str:
    """Returns the name of the incident's folder in the finding's stored command, or "" if there is none."""
    return os.path.basename("".join(_words_of(finding)[2:3]))


def _words_of(finding: Finding) -> list[str]:
    try:
        return shlex.split(finding.replay[:_LONGEST_COMMAND])
    except ValueError:
        return []
