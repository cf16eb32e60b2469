"""The exceptions that the guard raises."""

from collections.abc import Sequence
from typing import Any

from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.core.text import headlines_in, render


class UsageError(ValueError):
    """The command line or the config file is wrong. The message is all that the user needs."""


class GuardError(RuntimeError):
    """The guard stopped the run. `findings` holds the cause."""

    def __init__(self, findings: Sequence[Finding] | str) -> None:
        # A DataLoader rebuilds a worker's exception from its text.
        self.findings = headlines_in(findings) if isinstance(findings, str) else list(findings)
        self._source = findings
        super().__init__(findings if isinstance(findings, str) else render(self.findings))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source,)
