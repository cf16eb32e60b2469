"""MMEngine and MMDetection 3. Importing this registers the hook and the wrapper, so a config can turn them on::

custom_imports = dict(imports=["d2_ddp_guard.mm"])
custom_hooks = [dict(type="GuardHook")]
model_wrapper_cfg = dict(type="GuardedDDP")
"""

from d2_ddp_guard.integrations.mm.hook import GuardHook
from d2_ddp_guard.integrations.mm.wrapper import MMGuardedDDP

__all__ = ["GuardHook", "MMGuardedDDP"]
