"""Changes where this process and its children look for code: environment variables, `sys.path` and import hooks."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from d2_ddp_guard.runtime import patches
from d2_ddp_guard.runtime.registry import Holder

INSTALL_VARIABLE = "D2_GUARD_INSTALL"
"""Holds the arguments of `install()` as JSON. A process that inherits it installs the guard by itself."""
_SITE = str(Path(__file__).parent / "_site")


def variables_that_install(arguments: str) -> dict[str, str]:
    """Returns the variables under which a new Python process runs `_site/sitecustomize.py` with these arguments."""
    return {INSTALL_VARIABLE: arguments, "PYTHONPATH": os.pathsep.join([_SITE, *_python_path_without_ours()])}


def export(variables: Mapping[str, str], holder: Holder) -> None:
    """Sets the variables of `variables_that_install` in this process, until `holder` releases them."""
    os.environ.update(variables)
    holder.apply(patches.ENVIRONMENT, lambda: _remove_variables)


def after_import(module: str, function: Callable[[Any], None]) -> None:
    """Calls `function` with the module once it is imported, or at once if it is. wrapt's finder stays for good."""
    from wrapt import register_post_import_hook  # commands that install nothing start faster without it

    register_post_import_hook(function, module)


def search_first(folder: str) -> None:
    """Lets imports find the modules in `folder`, as Python does for the folder of a script."""
    sys.path.insert(0, folder)


def add_module(module: ModuleType) -> None:
    """Enters a module that was loaded from a path in `sys.modules`, where `dataclasses` and `pickle` look for it."""
    sys.modules[module.__name__] = module


def _remove_variables() -> None:
    os.environ.pop(INSTALL_VARIABLE, None)
    if paths := _python_path_without_ours():
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    else:
        os.environ.pop("PYTHONPATH", None)


def _python_path_without_ours() -> list[str]:
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE]
    return paths if any(paths) else []
