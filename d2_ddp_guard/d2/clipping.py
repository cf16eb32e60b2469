"""detectron2's clipping by value crashes on a parameter with no gradient, so the optimizer is not shown those."""

from typing import Any

from d2_ddp_guard.d2.config import value_at


def clips_by_value(cfg: Any) -> bool:
    clipping = value_at(cfg, "SOLVER.CLIP_GRADIENTS") or {}
    return bool(clipping.get("ENABLED")) and clipping.get("CLIP_TYPE") == "value"


class UnusedHidden:
    """Lasts for one step. Optimizers skip such parameters anyway, so the update is the same."""

    def __init__(self, optimizer: Any) -> None:
        self._hidden: list[tuple[dict[str, Any], list[Any]]] = []
        self._hooks = [optimizer.register_step_pre_hook(self._hide), optimizer.register_step_post_hook(self._show)]

    def remove(self) -> None:
        self._show()
        for hook in self._hooks:
            hook.remove()

    def _hide(self, optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            if len(used) < len(group["params"]):
                self._hidden.append((group, group["params"]))
                group["params"] = used

    def _show(self, *_: Any) -> None:
        while self._hidden:
            group, parameters = self._hidden.pop()
            group["params"] = parameters
