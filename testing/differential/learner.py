"""A plain loop's models and optimizers, and what it does with one batch."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from d2_ddp_guard import GuardedDDP
from testing.differential.models import MendingSGD, Net, OutOfMemory, OwnDDP


class Learner:
    def __init__(self, script):
        self.script, self.has = script, script.has
        has = self.has
        self.net = Net(has)
        self.other = nn.Linear(4, 4) if has("second_model") or has("critic") else nn.Identity()
        self.wrapped = self._wrap(self.net, find_unused_parameters=has("skipped_branch"))
        self.wrapped_other = self._wrap(self.other) if list(self.other.parameters()) else self.other
        self.model = torch.compile(self.wrapped, backend="aot_eager") if has("compile") else self.wrapped
        if has("compile_fullgraph"):
            self.losses = torch.compile(self.losses, backend="aot_eager", fullgraph=True)
        own = [*self.net.parameters(), *(self.other.parameters() if has("second_model") else ())]
        self.parameters = own
        self.optimizers = [self._optimizer(each) for each in ([own[:2], own[2:]] if has("two_optimizers") else [own])]
        self.critic_optimizer = self._optimizer(self.other.parameters()) if has("critic") else None
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 2, 0.5) if has("scheduler") else None
        # Older torch has no scaler for the CPU.
        has_scaler = has("scaler") and hasattr(torch.amp, "GradScaler")
        self.scaler = torch.amp.GradScaler("cpu", init_scale=256.0) if has_scaler else None
        self.ema = copy.deepcopy(self.net).requires_grad_(False) if has("ema") else None
        self.guard = None
        self._chains, self._two_views, self._has_critic = has("second_model"), has("two_views"), has("critic")

    def _wrap(self, module, **options):
        if not self.has("ddp"):
            return module
        kind = OwnDDP if self.has("subclass") else DistributedDataParallel
        if self.has("guarded_ddp") and self.script.guarded:
            kind = GuardedDDP
        return kind(module, process_group=self.script.group, gradient_as_bucket_view=self.has("bucket_view"), **options)

    def _optimizer(self, parameters):
        if self.has("lbfgs"):
            return torch.optim.LBFGS(parameters, lr=0.1, max_iter=2)
        decay = 0.0 if self.has("masked_prior") else 0.01
        if self.has("adam") and not self.has("mended_in_step"):
            return torch.optim.AdamW(parameters, lr=0.01, weight_decay=decay)
        kind = MendingSGD if self.has("mended_in_step") else torch.optim.SGD
        return kind(parameters, lr=0.02, momentum=0.9, weight_decay=decay)

    def parts(self):
        parts = [self.net, self.other, *self.optimizers, self.critic_optimizer, self.scheduler, self.scaler, self.ema]
        return [each for each in parts if each is not None]

    def losses(self, x, y, skip=False, fail=False):
        losses = {}
        for view in range(1 + self._two_views):
            output = self.model(x + view, y, skip, fail)
            if not isinstance(output, dict):
                features = self.wrapped_other(output).float() if self._chains else output
                fooled = {"fool": 0.1 * self.wrapped_other(output).square().mean()} if self._has_critic else {}
                output = {"fit": (features - y).square().mean(), **fooled}
            losses.update({f"{name}{view}": loss for name, loss in output.items()})
        return losses

    def learn(self, x, y, *, skip, fail, updates):
        """Whether the batch counts. With `updates` false, its gradients wait for the next one's."""
        if self.has("closure"):
            self.optimizers[0].step(lambda: self._closure(x, y, skip))
        elif self.has("sam"):
            self._sharpness_aware_step(x, y, skip)
        elif self.has("local_sgd"):
            self._local_steps(x, y, skip)
        else:
            parts = list(zip(x.chunk(2), y.chunk(2), strict=True)) if self.has("micro_batches") else [(x, y)]
            for index, part in enumerate(parts):
                with self._quiet() if not updates or index < len(parts) - 1 else contextlib.nullcontext():
                    losses = self._forward(*part, skip, fail)
                    if losses is None:
                        return False
                    total = sum(losses.values())
                    (self.scaler.scale(total) if self.scaler else total).backward()
            self._tell_guard(losses)
            if not updates:
                return True
            self._update()
            if self.critic_optimizer:
                self._train_critic(x)
        if self.scheduler:
            self.scheduler.step()
        if self.ema:
            for average, each in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.lerp_(each.detach(), 0.1)
        return True

    def total(self, value):
        value = value.detach().clone()
        if self.has("ddp"):
            dist.all_reduce(value, group=self.script.group)
        return value

    def _forward(self, x, y, skip, fail):
        try:
            with torch.autocast("cpu", torch.bfloat16, enabled=self.has("scaler")):
                losses = self.losses(x, y, skip, fail)
        except OutOfMemory:
            return None
        passed_over = self.has("nan_before_backward") and not self.total(sum(losses.values())).isfinite()
        return None if passed_over else losses

    def _sharpness_aware_step(self, x, y, skip):
        """Each rank climbs along its own gradient, and the gradient at that point updates the weights of before."""
        with self._quiet(always=True):
            sum(self.losses(x, y, skip).values()).backward()
        climbs = [(each, 0.5 * each.grad) for each in self.parameters if each.grad is not None]
        for each, climb in climbs:
            each.data += climb
            each.grad = None
        losses = self.losses(x, y, skip)
        sum(losses.values()).backward()
        self._tell_guard(losses)
        for each, climb in climbs:
            each.data -= climb
        self._update()

    def _local_steps(self, x, y, skip):
        """The ranks take different numbers of steps with no all-reduce, and then average their weights."""
        for _ in range(1 + self.script.is_odd_one):
            with self._quiet(always=True):
                losses = self.losses(x, y, skip)
                sum(losses.values()).backward()
            self._tell_guard(losses)
            self._update()
        for each in self.parameters:
            each.data.copy_(self.total(each) / len(self.script.program.members))

    def _quiet(self, *, always=False):
        stack = contextlib.ExitStack()
        for each in (self.wrapped, self.wrapped_other):
            if (always or self.has("no_sync")) and hasattr(each, "no_sync"):
                stack.enter_context(each.no_sync())
        return stack

    def _tell_guard(self, losses):
        if self.guard and self.has("after_backward"):
            self.guard.after_backward(losses)

    def _closure(self, x, y, skip):
        self.optimizers[0].zero_grad()
        losses = self.losses(x, y, skip)
        sum(losses.values()).backward()
        self._tell_guard(losses)
        return self.total(sum(losses.values()))

    def _update(self):
        if self.has("clip"):
            for optimizer in self.optimizers if self.scaler else ():
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.parameters, 1.0)
        gradients = [each.grad for each in self.parameters if each.grad is not None]
        if not self.has("nan_after_backward") or all(each.isfinite().all() for each in gradients):
            for optimizer in self.optimizers:
                self.scaler.step(optimizer) if self.scaler else optimizer.step()
        if self.scaler:
            self.scaler.update()
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _train_critic(self, x):
        self.critic_optimizer.zero_grad()
        with torch.no_grad():
            made = self.net(x)
        (self.wrapped_other(made) - self.wrapped_other(x) - 1).square().mean().backward()
        self.critic_optimizer.step()
