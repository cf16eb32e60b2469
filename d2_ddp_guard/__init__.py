"""A run either trains correctly, or stops on every rank and says what is wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from d2_ddp_guard.core import Finding, GuardError, Rule, hint_if_missing

if TYPE_CHECKING:
    from d2_ddp_guard.check import check_dataset
    from d2_ddp_guard.ddp.wrapper import GuardedDDP
    from d2_ddp_guard.engine.guard import Guard
    from d2_ddp_guard.installer import install, uninstall
    from d2_ddp_guard.integrations.d2.config import add_guard_config
    from d2_ddp_guard.integrations.d2.hook import GuardHook
    from d2_ddp_guard.integrations.d2.launch import launch
    from d2_ddp_guard.integrations.d2.loading.mapper import GuardedMapper
    from d2_ddp_guard.integrations.d2.registration import register_dataset
    from d2_ddp_guard.integrations.d2.trainer import GuardedTrainer
    from d2_ddp_guard.step.check import Check
    from d2_ddp_guard.step.ground_truth import GroundTruth

__all__ = [
    "Check",
    "Finding",
    "GroundTruth",
    "Guard",
    "GuardError",
    "GuardHook",
    "GuardedDDP",
    "GuardedMapper",
    "GuardedTrainer",
    "Rule",
    "add_guard_config",
    "check_dataset",
    "install",
    "launch",
    "register_dataset",
    "uninstall",
]

# Imported on first use, so that each name needs only its own dependencies.
_HOMES = {
    "Check": "step.check",
    "GroundTruth": "step.ground_truth",
    "Guard": "engine.guard",
    "GuardHook": "integrations.d2.hook",
    "GuardedDDP": "ddp.wrapper",
    "GuardedMapper": "integrations.d2.loading.mapper",
    "GuardedTrainer": "integrations.d2.trainer",
    "add_guard_config": "integrations.d2.config",
    "check_dataset": "check",
    "install": "installer",
    "launch": "integrations.d2.launch",
    "register_dataset": "integrations.d2.registration",
    "uninstall": "installer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with hint_if_missing(name):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
