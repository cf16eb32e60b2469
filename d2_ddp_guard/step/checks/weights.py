"""No checkpoint holds a NaN or an infinity."""

from d2_ddp_guard.pytorch.finite import not_finite, values_of
from d2_ddp_guard.step.check import Check, Findings
from d2_ddp_guard.step.rules.losses import weights_not_finite
from d2_ddp_guard.step.state import RunState, StepState


class SavedWeightsCheck(Check):
    label = "the weights before saving"

    def on_start(self, run: RunState) -> None:
        self._began_not_finite = set(not_finite(run.model.module.named_buffers(remove_duplicate=False)))

    def before_saving(self, step: StepState) -> Findings:
        state = step.run.model.module.state_dict(keep_vars=True)

        def is_spoilt(name: str) -> bool:
            """A mask, or a quantisation observer, holds infinities on purpose."""
            is_learnt = state[name].requires_grad or "running_" in name
            return is_learnt or (name not in self._began_not_finite and bool(values_of(state[name]).isnan().any()))

        spoilt = list(filter(is_spoilt, not_finite(state.items())))
        return [weights_not_finite(spoilt, list(state))] if spoilt else None
