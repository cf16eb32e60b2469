"""What a framework calls things. A rule reads these as it writes its message, so finished text is never edited."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from d2_ddp_guard.core.settings import key_of


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The defaults are those of detectron2 with a yacs config."""

    settings_in: Literal["yacs", "lazy", "keywords"] = "yacs"
    learning_rate: str = "SOLVER.BASE_LR"
    output_dir: str = "an OUTPUT_DIR"
    mapper: str = "mapper"
    """What turns a record into a sample."""

    def setting(self, name: str, value: Any = None) -> str:
        """One of the guard's own settings, by its keyword, as the user would write it."""
        key = f"GUARD.{key_of(name)}"
        if self.settings_in == "yacs":
            shown = f'("{value[0]}",)' if isinstance(value, list) else value
            return key if value is None else f"{key} {shown}"
        if self.settings_in == "lazy":
            shown = f"[{value[0]}]" if isinstance(value, list) else value
            return key.lower() if value is None else f"{key.lower()}={shown}"
        return name if value is None else f"{name}={json.dumps(value)}"


YACS = Terms()
PLAIN_LOOP = Terms(
    settings_in="keywords", learning_rate="the learning rate", output_dir="an output folder", mapper="dataset"
)
