"""Sees what `load_state_dict` passes over, which a script with `strict=False` seldom asks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any


def load_state(load: Callable[..., Any], module: Any, *arguments: Any, **keywords: Any) -> Any:
    """Wraps `Module.load_state_dict`, and notes a load in which no key has matched."""
    result = load(module, *arguments, **keywords)
    stored = arguments[0] if arguments else keywords.get("state_dict")
    if isinstance(stored, Mapping) and 0 < len(stored) == len(getattr(result, "unexpected_keys", ())):
        from d2_ddp_guard.step.checks.initial import note_empty_load  # a script that only predicts pays nothing

        with suppress(Exception):  # no tensor that cannot be read may fail the script's load
            note_empty_load(module, stored)
    return result
