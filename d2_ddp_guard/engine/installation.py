"""What `install()` has asked for, and whether a guard is in charge to which the inferred ones must give way."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from d2_ddp_guard.core import Finding, Settings
from d2_ddp_guard.core.roster import WeakRoster


@dataclass
class Installation:
    is_in_force: bool = False
    output_dir: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    framework_config: Any = None
    """The one from which a known framework last built a part."""
    framework_dir: str | None = None
    explain_crash: Callable[[Exception], list[Finding]] = lambda _: []
    """For an exception that ends the process before any guard is at work."""
    watch_for_a_crash: Callable[[], None] = lambda: None
    deactivate: Callable[[], None] = lambda: None
    _in_charge: dict[object, bool] = field(default_factory=dict)
    """For each holder, whether it is a trainer."""
    _own_guards: WeakRoster[Any] = field(default_factory=WeakRoster)

    @property
    def may_infer(self) -> bool:
        """With several ranks it depends on calls alone, never on what has been collected, so all ranks answer alike."""
        return self.is_in_force and not self._in_charge

    def apply_policy(self, findings: Sequence[Finding]) -> list[Finding]:
        """For what is found while no guard is at work."""
        return Settings().updated(self.settings).apply_policy(findings)

    def folder(self, trainers_own: Any = None) -> str:
        """A trainer's folder may be a URL, where the guard cannot write."""
        folders = (self.output_dir, trainers_own, self.framework_dir, os.curdir)
        return next(os.fspath(each) for each in folders if each and "://" not in os.fspath(each))

    def take_charge(self, guard: Any = None) -> Callable[[], None]:
        """Keeps guards from being inferred, until the returned function is called. A trainer passes no `guard`."""
        token = object()
        self._in_charge[token] = guard is None
        if guard is not None:
            self._own_guards.add(guard)
        self.deactivate()
        return partial(self._in_charge.pop, token, None)  # type: ignore[return-value]

    def is_taken_care_of(self, optimizer: Any) -> bool:
        """True if a known trainer is running, or a `Guard` of the script's own watches this optimizer."""
        return any(self._in_charge.copy().values()) or any(each.watches(optimizer) for each in self._own_guards)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        give_back = self.take_charge()
        try:
            yield
        finally:
            give_back()


installation = Installation()
