"""Defines `GuardHook`, the one line that guards a detectron2 trainer."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase

from d2_ddp_guard.core import Settings
from d2_ddp_guard.distributed.transport.comm import Comm
from d2_ddp_guard.engine.guard import Guard, session_of
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import guard_node, is_lazy, output_dir_in
from d2_ddp_guard.integrations.d2.driver import Detectron2Driver
from d2_ddp_guard.integrations.d2.preflight.stages import DataStages
from d2_ddp_guard.runtime.boundary import shared
from d2_ddp_guard.runtime.objects import wrap_method


class GuardHook(HookBase):
    """Guards a detectron2 trainer: its data, its DDP wrapper and every step. Register it on every rank::

        trainer.register_hooks([GuardHook()])

    Args:
        cfg: the LazyConfig or yacs config of a trainer that has none, such as a `SimpleTrainer`. It becomes
            `trainer.cfg`. Without one there is no guard node to read, and no config for the ranks to compare.
        output_dir: where the findings log goes; the default is the config's, or else the checkpointer's.
        settings: the fields of `Settings`, such as `find_unused="never"`. They win over the config's guard node.
    """

    last_resort: str | None = None
    """The folder for findings if the trainer has none."""
    guard: Guard | None = None
    """The guard of the current or last training; its `findings` are all that this rank reported."""

    @shared.entry
    def __init__(self, *, cfg: Any = None, output_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        Settings().updated(settings)  # a typo should fail on the line that holds it
        Settings().updated(guard_node(cfg) or {})
        self._cfg, self._output_dir, self._keywords = cfg, output_dir, settings
        self._prepared: tuple[Guard, DataStages | None] | None = None
        self._trainer: Any = None
        self._driver: Detectron2Driver | None = None
        self._opened = self._is_the_trainers = False
        self._undo = ExitStack()

    @classmethod
    def continuing(cls, guard: Guard, stages: DataStages | None) -> "GuardHook":
        """Returns the hook for a trainer whose guard has been at work since its constructor."""
        hook = cls()
        hook._prepared, hook._is_the_trainers = (guard, stages), True
        return hook

    @property
    def trainer(self) -> Any:
        return self._trainer

    @trainer.setter
    @shared.entry
    def trainer(self, trainer: Any) -> None:
        """Wraps the trainer's `before_train` on registration, to get ahead of the hooks registered earlier."""
        self._trainer = trainer
        if trainer is not None:
            if self._cfg is not None and getattr(trainer, "cfg", None) is None:
                trainer.cfg = self._cfg
            wrap_method(trainer, "before_train", self.before_all_hooks, self._undo, shared)

    @shared.entry
    def before_train(self) -> None:
        if not self._opened:  # training has been started a second time
            self._open()
        driver, self._driver, self._opened = self._driver, None, False
        if driver:
            driver.start()

    def before_all_hooks(self, before_train: Callable[[], None]) -> None:
        """Builds the guard before any hook's `before_train`, so that a failure there stops every rank too."""
        self._undo.close()
        self._open()
        with self._driver.session.supervise() if self._driver else nullcontext():
            before_train()

    def _open(self) -> None:
        """Builds the guard and its driver, unless the hook is turned off or another `GuardHook` takes over."""
        self._opened = True
        hooks = [hook for hook in private.hooks_of(self.trainer) if isinstance(hook, GuardHook)]
        hooks.sort(key=lambda hook: not hook._is_the_trainers)
        if hooks and hooks[-1] is not self:  # the user's own hook wins over GuardedTrainer's
            return
        for other in hooks[:-1]:
            if other._prepared:
                other._prepared[0].close()
        prepared, self._prepared = self._prepared, None
        cfg = getattr(self.trainer, "cfg", None)
        settings = Settings(enabled=True).updated(guard_node(cfg) or {}).updated(self._keywords)
        if not settings.enabled:
            key = "guard.enabled" if is_lazy(cfg) else "GUARD.ENABLED"
            logging.getLogger("detectron2.guard").warning(f"{key} is False, so this run is not guarded.")
            self._keep_install_out()
            return
        if prepared:
            self.guard = prepared[0]
        else:
            self.guard = Guard(output_dir=self._find_output_dir(cfg) or self.last_resort, **vars(settings))
        if session := session_of(self.guard):
            stages = (prepared and prepared[1]) or DataStages(session.preflight)
            self._driver = session.boundary.call(Detectron2Driver, self.trainer, session, stages)

    def _keep_install_out(self) -> None:
        """Keeps `install()` from guarding this training, since a hook that is turned off wins over it."""
        undo = ExitStack()

        def after_train(run_hooks: Callable[[], None]) -> None:
            with undo:
                run_hooks()

        undo.enter_context(installation.in_charge())
        wrap_method(self.trainer, "after_train", after_train, undo, shared)

    def _find_output_dir(self, cfg: Any) -> Any:
        """Returns the folder for findings. With no yacs config that is collective, as rank 0 alone may know."""
        own = self._output_dir or output_dir_in(cfg)
        if isinstance(cfg, CfgNode):
            return own
        holders = [self.trainer, *private.hooks_of(self.trainer)]
        folders = (getattr(getattr(each, "checkpointer", None), "save_dir", None) for each in holders)
        saved_to = next((os.fspath(each) for each in folders if each and isinstance(each, (str, os.PathLike))), None)
        first = Comm.of().gather_broadcast(saved_to, lambda told: next(filter(None, told.values()), None))
        return own or saved_to or first
