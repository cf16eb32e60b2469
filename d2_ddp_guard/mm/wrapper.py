"""Stored pickles of a model name its wrapper's class in this module, so the class must be found here."""

from d2_ddp_guard.integrations.mm.wrapper import MMGuardedDDP

__all__ = ["MMGuardedDDP"]
