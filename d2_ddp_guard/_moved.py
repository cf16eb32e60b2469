"""Where the public names were first released. Programs and pickles that name these modules keep working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from typing import Any

_MOVED = {
    "d2": "integrations.d2",
    "d2.config": "integrations.d2.config",
    "d2.hook": "integrations.d2.hook",
    "d2.launch": "integrations.d2.launch",
    "d2.mapper": "integrations.d2.loading.mapper",
    "d2.trainer": "integrations.d2.trainer",
    "mm.hook": "integrations.mm.hook",
    "mm.wrapper": "integrations.mm.wrapper",
    "step.guard": "engine.guard",
}
_PREFIX = f"{__package__}."


class MovedModules:
    """An import finder that is its own loader."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_moved = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in _MOVED
        return spec_from_loader(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = import_module(_PREFIX + _MOVED[module.__name__.removeprefix(_PREFIX)])
