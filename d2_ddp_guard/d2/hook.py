"""The one line to add."""

import logging
import os
from typing import Any

from detectron2.engine import HookBase

from d2_ddp_guard.core.settings import Settings
from d2_ddp_guard.d2 import private
from d2_ddp_guard.d2.config import guard_node
from d2_ddp_guard.d2.preflight import Preflight
from d2_ddp_guard.d2.session import Session
from d2_ddp_guard.step.guard import Guard


class GuardHook(HookBase):
    """Guards a detectron2 trainer: its data, its DDP wrapper and every step. Register it on every rank::

        trainer.register_hooks([GuardHook()])

    Args:
        output_dir: where the findings log goes; the default is `cfg.OUTPUT_DIR`.
        settings: the fields of `Settings`, such as `find_unused="never"`. They win over `cfg.GUARD`.
    """

    def __init__(self, *, output_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        Settings().updated(settings)  # a typo should fail on the line that holds it
        self._output_dir, self._keywords = output_dir, settings
        self._prepared: tuple[Guard, Preflight] | None = None
        self.guard: Guard | None = None
        """The guard of the current or last training; its `findings` are all that this rank reported."""

    @classmethod
    def continuing(cls, guard: Guard, preflight: Preflight) -> "GuardHook":
        """For a trainer whose guard has been at work since its constructor."""
        hook = cls()
        hook._prepared = guard, preflight
        return hook

    def before_train(self) -> None:
        prepared, self._prepared = self._prepared, None
        last = [hook for hook in private.hooks_of(self.trainer) if isinstance(hook, GuardHook)][-1:]
        if last and last[0] is not self:  # the user's own hook wins over GuardedTrainer's
            if prepared:
                prepared[0].close()
            return
        cfg = getattr(self.trainer, "cfg", None)
        settings = Settings(enabled=True).updated(guard_node(cfg) or {}).updated(self._keywords)
        if not settings.enabled:
            logging.getLogger("detectron2.guard").warning("GUARD.ENABLED is False, so this run is not guarded.")
            return
        if prepared:
            self.guard, preflight = prepared
        else:
            self.guard = Guard(output_dir=self._output_dir or getattr(cfg, "OUTPUT_DIR", None), **vars(settings))
            preflight = Preflight(self.guard)
        Session(self.trainer, self.guard, preflight).start()
