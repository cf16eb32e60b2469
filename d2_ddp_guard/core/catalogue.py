"""The rule catalogue. A rule is declared beside its check, in any `rules` package, and found here."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from d2_ddp_guard.core.finding import Finding, Severity, Tag

_PACKAGE = Path(__file__).parents[1]
_RULES: dict[str, "Rule"] = {}


@dataclass(frozen=True)
class Rule:
    """Declaring one enters it in the catalogue. Ids are public and stable."""

    id: str
    severity: Severity
    cause: str
    unguarded: str
    """What happens without the guard, with the stock error text that people search for."""
    remedy: str
    tags: Tag = Tag.NONE

    def __post_init__(self) -> None:
        if _RULES.setdefault(self.id, self) != self:
            raise ValueError(f"rule {self.id} is declared twice")

    @property
    def stock_errors(self) -> list[str]:
        """The messages that `unguarded` quotes, as against the names of functions and arguments."""
        return [each for each in self.unguarded.split("`")[1::2] if " " in each or each == "FileNotFoundError"]

    def finding(self, message: str, *, severity: Severity | None = None, **details: Any) -> Finding:
        return Finding(self.id, severity or self.severity, message, **{"tags": self.tags, **details})


@cache
def all_rules() -> dict[str, Rule]:
    for path in sorted(_PACKAGE.glob("*/rules/[!_]*.py")):
        import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts))
    return dict(sorted(_RULES.items()))


def tags_of(rule: str) -> Tag:
    """For a finding that was stored, or came from another rank."""
    return all_rules()[rule].tags if rule in all_rules() else Tag.NONE
