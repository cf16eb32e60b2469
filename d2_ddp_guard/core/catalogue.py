"""The rule catalogue. A rule is declared beside its check, in any `rules` package, and found here."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from d2_ddp_guard.core.finding import SEVERITIES, Finding, Severity, Tag

_PACKAGE = Path(__file__).parents[1]
_BUILT_IN: dict[str, "Rule"] = {}
_USERS: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """One kind of fault. Declaring a rule enters it in the catalogue, so that `ignore`, `warn` and `stop` know its id.

    Args:
        id: a name such as "box-too-thin". The guard's own ids are public and stable.
        severity: "error" stops the run on all ranks; "warning" and "note" are only reported.
        cause: what the rule looks for, in a sentence.
    """

    id: str
    severity: Severity
    cause: str
    unguarded: str = ""
    """What happens without the guard, with the stock error text that people search for."""
    remedy: str = ""
    tags: Tag = Tag.NONE

    def __post_init__(self) -> None:
        if self.severity not in SEVERITIES:
            raise ValueError(f"rule {self.id} has the severity {self.severity!r}; it takes one of {SEVERITIES}")
        declared_in = sys._getframe(2).f_globals.get("__name__", "")
        is_built_in = declared_in.startswith(f"{_PACKAGE.name}.")
        if not is_built_in:
            import_rules_of("*")
        if _BUILT_IN.get(self.id, self) != self:
            raise ValueError(f"rule {self.id} is one of the guard's own; choose another id")
        # A notebook's cell may declare the user's rule again, with other words.
        (_BUILT_IN if is_built_in else _USERS)[self.id] = self

    @property
    def stock_errors(self) -> list[str]:
        """The messages that `unguarded` quotes, as against the names of functions and arguments."""
        return [each for each in self.unguarded.split("`")[1::2] if " " in each or each == "FileNotFoundError"]

    def finding(self, message: str, *, severity: Severity | None = None, **details: Any) -> Finding:
        """Returns a finding of this rule. `details` are fields of `Finding`, such as `fix` and `evidence`."""
        return Finding(self.id, severity or self.severity, message, **{"tags": self.tags, **details})


def all_rules() -> dict[str, Rule]:
    """Returns the guard's rules and those that the user has declared, by id."""
    import_rules_of("*")
    return dict(sorted((_BUILT_IN | _USERS).items()))


def is_built_in(rule: str) -> bool:
    """True for the id of one of the guard's own rules."""
    import_rules_of("*")
    return rule in _BUILT_IN


@cache
def import_rules_of(package: str) -> None:
    """Imports the modules that declare the rules of one of the guard's packages, or with "*" those of all."""
    for path in sorted(_PACKAGE.glob(f"{package}/rules/[!_]*.py")):
        import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))


def tags_of(rule: str) -> Tag:
    """Returns a rule's tags, for a finding that was stored or came from another rank."""
    return known.tags if (known := all_rules().get(rule)) else Tag.NONE
