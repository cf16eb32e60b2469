"""Guards MMEngine's DDP wrapper, and keeps it on the device that its model is on."""

from typing import Any

import torch
from mmengine.model import MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS

from d2_ddp_guard.ddp.wrapper import GuardedDDP
from d2_ddp_guard.integrations.mm.placement import device_ids_for


@MODEL_WRAPPERS.register_module(name="GuardedDDP")
class MMGuardedDDP(GuardedDDP, MMDistributedDataParallel):
    """Takes the arguments of `GuardedDDP`. Buffers are not broadcast, as in a config with no `model_wrapper_cfg`."""

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        device_ids: Any = None,
        broadcast_buffers: bool = False,
        detect_anomalous_params: bool = False,
        **kwargs: Any,
    ) -> None:
        devices = {str(parameter.device) for parameter in module.parameters()}
        device_ids = device_ids_for(devices, device_ids, torch.cuda.device_count())
        super().__init__(module, device_ids=device_ids, broadcast_buffers=broadcast_buffers, **kwargs)
        self.detect_anomalous_params = detect_anomalous_params
