"""Turns the setting `checks` into `Check` objects. An entry is an object, a class, or the name of either."""

import importlib.util
import os
import pkgutil
import sys
from functools import cache
from types import ModuleType
from typing import Any

from d2_ddp_guard.core import Settings, SettingsError, format_error, not_checked, terminal
from d2_ddp_guard.core.inherited import InheritedCheck
from d2_ddp_guard.runtime.environment import add_module
from d2_ddp_guard.step.check import Check


def build_checks(settings: Settings) -> list[Check]:
    """Returns the user's checks for one training. Raises `SettingsError` for an entry that is no check."""
    checks = [check for entry in settings.checks if (check := _build(entry)) is not None]
    if len(checks) == len(settings.checks) > 0:
        settings.verify_rule_ids()  # the checks' own rules are known only now
    return checks


def _build(entry: Any) -> Check | None:
    if isinstance(entry, InheritedCheck):
        try:
            entry = entry.load()
        except Exception as error:  # the child may be another program, which lacks the class
            why = f"this process cannot get it from the one that called install(): {error}"
            terminal.show([not_checked(entry.name, why, 'name it as checks=["file.py:Class"]')])
            return None
    try:
        found = _find(entry) if isinstance(entry, str) else entry
        check = found() if isinstance(found, type) and issubclass(found, Check) else found
    except Exception as error:
        raise SettingsError(f"checks: cannot build {entry}:\n{format_error(error)}") from None
    if not isinstance(check, Check):
        raise SettingsError(f"checks: {entry} is no Check; derive its class from d2_ddp_guard.Check")
    return check


def _find(name: str) -> Any:
    """Returns what `file.py:Name` or `module:Name` names."""
    home, _, attribute = name.rpartition(":")
    if home.endswith(".py"):
        return getattr(_module_in(os.path.abspath(home)), attribute)
    return pkgutil.resolve_name(name)


@cache
def _module_in(path: str) -> ModuleType:
    """Runs a file as a module, once. If the script has imported that file already, its module is returned."""
    name = os.path.splitext(os.path.basename(path))[0]
    for known in map(sys.modules.get, (name, "__main__")):
        if known and os.path.abspath(getattr(known, "__file__", None) or "") == path:
            return known
    spec = importlib.util.spec_from_file_location(f"d2_guard_checks_{name}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    add_module(module)
    spec.loader.exec_module(module)
    return module
