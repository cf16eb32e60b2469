"""Lists what has changed in this process, without asking the guard: it compares every loaded library's attributes."""

import _signal
import faulthandler
import inspect
import os
import signal
import sys
import threading
from collections import OrderedDict

_OURS = ("d2_ddp_guard", "testing", "tests", "__main__")


def _is_code(value):
    return callable(value) or isinstance(value, (staticmethod, classmethod, property))


def snapshot():
    """Maps each function, class and table of hooks, as (owner, name), and each part of the process, to its value."""
    found = {}
    for module_name, module in list(sys.modules.items()):
        if not inspect.ismodule(module) or module_name.startswith(_OURS):
            continue
        classes = [each for each in list(vars(module).values()) if issubclass(type(each), type)]
        for owner in (module, *classes):
            for name, value in list(vars(owner).items()):
                if _is_code(value):
                    found[owner, name] = value
                elif type(value) is OrderedDict and "hook" in name:
                    found[owner, name] = tuple(value.values())
    found[os, "environ"] = tuple(f"{name}={value}" for name, value in sorted(os.environ.items()))
    found[faulthandler, "enable"] = faulthandler.is_enabled()
    found[signal, "SIGINT"], found[signal, "SIGTERM"] = map(_signal.getsignal, (signal.SIGINT, signal.SIGTERM))
    return found


def changes(before):
    """Returns the keys whose values are others now, or that an owner has gained."""
    now, owners = snapshot(), {owner for owner, _ in before}

    def differs(key):
        if key not in before:  # it was inherited, or it is an import's
            return key[0] in owners and "d2_ddp_guard" in getattr(
                getattr(now[key], "__code__", None), "co_filename", ""
            )
        old, new = before[key], now[key]
        return old is not new and not (type(old) in (tuple, int) and type(old) is type(new) and old == new)

    return {key for key in now if differs(key)} | (before.keys() - now.keys())


def our_threads():
    return sorted(each.name for each in threading.enumerate() if each.name.startswith("d2-guard"))
