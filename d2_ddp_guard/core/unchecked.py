"""What was not checked is never shown as passed."""

import traceback

from d2_ddp_guard.core import relay, terminal
from d2_ddp_guard.core.catalogue import Rule
from d2_ddp_guard.core.finding import Finding

NOT_CHECKED = Rule(
    "not-checked",
    "note",
    cause="A check cannot run on this model, loader or version. A warning when the check itself broke.",
    unguarded="Nothing: training is not affected.",
    remedy="Follow the finding's advice, if it has any. Please report a check that broke.",
)


class NotChecked(Exception):
    """Raised by a check or an adapter that cannot read its input. It stays on."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def not_checked(what: str, why: str, fix: str = "") -> Finding:
    return NOT_CHECKED.finding(f"{what}: {why}", fix=fix)


def say_unguarded(what: str, why: str) -> None:
    """Tells the user, and `d2-guard run` for its summary, of training that no guard checks."""
    line = f"{what} is not guarded: {why}"
    relay.note(relay.Kind.UNGUARDED, text=line)
    terminal.say(line)


def check_broke(what: str, error: Exception) -> Finding:
    message = f"{what}: the check failed with {type(error).__name__} and is now off; training goes on"
    fix = "nothing in your code; please report this stack to d2_ddp_guard"
    return NOT_CHECKED.finding(message, severity="warning", fix=fix, stack="".join(traceback.format_exception(error)))
