"""Loops whose updates miss parameters or do nothing, and ordinary ones that look like them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD

from d2_ddp_guard import Guard
from testing import loops

STEPS = 10


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return {"loss": (self.head(self.body(x)) - x.flip(1)).square().mean()}


class Loop:
    """A healthy one. A subclass changes a part."""

    steps = STEPS

    def __init__(self):
        torch.manual_seed(0)
        self.model = Net()
        self.optimizer = SGD(self.model.parameters(), 0.05)
        self.prepare()

    def prepare(self):
        pass

    def loss(self):
        return self.model(torch.randn(6, 4, dtype=self.model.head.weight.dtype))["loss"]

    def step(self, number):
        self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()

    def run(self, guarded=True):
        guard = Guard(self.model) if guarded else None
        for number in guard.steps(range(self.steps)) if guard else range(self.steps):
            self.step(number)
        return [each for each in guard.findings if each.severity != "note"] if guard else []


class SwappedHead(Loop):
    def prepare(self):
        self.model.head = nn.Linear(8, 4)


class RebuiltModel(Loop):
    def prepare(self):
        self.model = copy.deepcopy(self.model)


class UnfrozenLater(Loop):
    steps = 55

    def prepare(self):
        self.model.body.requires_grad_(False)
        self.optimizer = SGD(self.model.head.parameters(), 0.05)

    def step(self, number):
        self.model.body.requires_grad_(number >= 20)
        super().step(number)


class NeverCleared(Loop):
    def step(self, number):
        self.loss().backward()
        self.optimizer.step()


class ZeroGradNotCalled(Loop):
    """Of two optimizers, one is forgotten."""

    def prepare(self):
        self.optimizer, self.other = SGD(self.model.body.parameters(), 0.05), SGD(self.model.head.parameters(), 0.05)

    def step(self, number):
        super().step(number)
        self.other.step()


class ClearedTooLate(Loop):
    to_none = True

    def step(self, number):
        self.loss().backward()
        self.optimizer.zero_grad(self.to_none)
        self.optimizer.step()


class ZeroedTooLate(ClearedTooLate):
    to_none = False


class NoBackward(Loop):
    def step(self, number):
        self.loss()
        self.optimizer.step()


class LeftInEval(Loop):
    def step(self, number):
        super().step(number)
        if number == 3:
            self.validate()

    @torch.no_grad()
    def validate(self):
        self.model.eval()
        self.loss()


class LeftOutOfASecondPass(Loop):
    steps = 55

    def prepare(self):
        self.optimizer = SGD(self.model.body.parameters(), 0.05)

    def step(self, number):
        for trains_head in (False, True) if number >= 10 else (False,):
            self.model.head.requires_grad_(trains_head)
            self.model.zero_grad()
            self.loss().backward()
            self.optimizer.step()


class NewHeadNeverCleared(Loop):
    steps = 60

    def step(self, number):
        if number == 10:
            self.model.body.requires_grad_(False).zero_grad()
            self.model.head = nn.Linear(8, 4)
            self.first_optimizer, self.optimizer = self.optimizer, SGD(self.model.head.parameters(), 1e-3)
        super().step(number) if number < 10 else NeverCleared.step(self, number)


FAULTS = {
    LeftOutOfASecondPass: ("parameters-not-optimized", "of head,", "optimizer"),
    NewHeadNeverCleared: ("update-ineffective", "not cleared", "head.bias"),
    SwappedHead: ("parameters-not-optimized", "2 parameters of head,", "[4, 8], [4]"),
    RebuiltModel: ("parameters-not-optimized", "of the model,", "holds 6 parameters"),
    UnfrozenLater: ("parameters-not-optimized", "of body,", "add_param_group"),
    NeverCleared: ("update-ineffective", "not cleared", "head.bias"),
    ZeroGradNotCalled: ("update-ineffective", "not cleared", "head.bias"),
    ClearedTooLate: ("update-ineffective", "found no gradient", "backward ran, so zero_grad()"),
    ZeroedTooLate: ("update-ineffective", "gradients of zero", "zero_grad() is called between"),
    NoBackward: ("update-ineffective", "found no gradient", "backward() is not called"),
    LeftInEval: ("update-ineffective", "since iteration 4", "body.1"),
}


@pytest.mark.parametrize("loop", FAULTS)
def test_a_fault_gets_one_warning(loop):
    (finding,), (rule, message, detail) = loop().run(), FAULTS[loop]
    assert (finding.rule, finding.severity) == (rule, "warning") and message in finding.message
    assert detail in " ".join([*finding.evidence, finding.fix])


@pytest.mark.parametrize("loop", [SwappedHead, RebuiltModel, ClearedTooLate, ZeroedTooLate, NoBackward])
def test_without_the_guard_the_head_never_moves(loop):
    loop = loop()
    before = loop.model.head.weight.clone()
    loop.run(guarded=False)
    assert torch.equal(loop.model.head.weight, before)


class ClearedByModel(Loop):
    def step(self, number):
        loss = self.loss()
        self.model.zero_grad(set_to_none=False)
        loss.backward()
        self.optimizer.step()


class ClearedThroughData(Loop):
    def step(self, number):
        self.loss().backward()
        self.optimizer.step()
        for each in self.model.parameters():
            each.grad.data.zero_()


class ClearedByHand(Loop):
    def step(self, number):
        for each in self.model.parameters():
            each.grad = None
        self.loss().backward()
        self.optimizer.step()


class Overwritten(Loop):
    def step(self, number):
        parameters = list(self.model.parameters())
        for each, gradient in zip(parameters, torch.autograd.grad(self.loss(), parameters), strict=True):
            each.grad = gradient
        self.optimizer.step()


class Accumulating(Loop):
    steps = 20

    def step(self, number):
        self.loss().backward()
        if number % 4 == 3:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)


class AccumulatingOptimizer(Loop):
    class Patient(torch.optim.Optimizer):
        calls = 0

        def step(self):
            self.calls += 1
            for each in self.param_groups[0]["params"] if self.calls % 6 == 0 else ():
                each.data -= 0.01 * each.grad
                each.grad.zero_()

    steps, step = 20, NeverCleared.step

    def prepare(self):
        self.optimizer = self.Patient(self.model.parameters(), {})


class TakingTurns(Loop):
    """As in a GAN: each backward adds to the other optimizer's gradients, and one of them steps rarely."""

    steps, prepare = 16, ZeroGradNotCalled.prepare

    def step(self, number):
        super().step(number)
        if number % 8 == 7:
            self.other.zero_grad()
        self.loss().backward()
        if number % 8 == 7:
            self.other.step()


class HeadByHand(Loop):
    def prepare(self):
        self.optimizer = SGD(self.model.body.parameters(), 0.05)

    def step(self, number):
        super().step(number)
        for each in self.model.head.parameters():
            each.data -= 0.05 * each.grad
            each.grad = None


class MasterWeights(Loop):
    """Of the head alone, whose small updates bfloat16 loses at first."""

    def prepare(self):
        self.model.bfloat16()
        self.pairs = [(each, each.detach().float().requires_grad_()) for each in self.model.head.parameters()]
        self.optimizer = SGD([*self.model.body.parameters(), *(master for _, master in self.pairs)], 1e-9)

    def step(self, number):
        self.model.zero_grad()
        self.loss().backward()
        for each, master in self.pairs:
            master.grad = each.grad.float()
        self.optimizer.step()
        for each, master in self.pairs:
            each.data.copy_(master)


class AllOnMasterWeights(MasterWeights):
    def prepare(self):
        self.pairs = [(each, each.detach().clone().requires_grad_()) for each in self.model.parameters()]
        self.optimizer = SGD([master for _, master in self.pairs], 0.0)


class WarmUpFromZero(Loop):
    def step(self, number):
        self.optimizer.param_groups[0]["lr"] = 0.05 * (number > 6)
        super().step(number)


class Teacher(Loop):
    """It is part of the model and has gradients, and an average is kept beside it."""

    def prepare(self):
        self.model.teacher, self.average = Net().eval(), copy.deepcopy(self.model)

    def loss(self):
        return super().loss() + self.model.teacher(torch.randn(6, 4))["loss"]


class Scaled(Loop):
    """The first updates overflow."""

    def prepare(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-8)

    def step(self, number):
        self.optimizer.zero_grad(set_to_none=False)
        self.scaler.scale(self.loss() * 2.0**40).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Closure(Loop):
    def step(self, number):
        self.optimizer.zero_grad()
        self.optimizer.step(lambda: self.loss().backward())


class InBackward(Loop):
    def prepare(self):
        def update(parameter):
            optimizers[parameter].step()
            parameter.grad = None

        optimizers = {each: SGD([each], 0.05) for each in self.model.parameters()}
        for each in optimizers:
            each.register_post_accumulate_grad_hook(update)

    def step(self, number):
        self.loss().backward()


class WithoutGradients(Loop):
    class RandomSearch(torch.optim.Optimizer):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data += 1e-3 * torch.randn_like(each)

    step = NoBackward.step

    def prepare(self):
        self.optimizer = self.RandomSearch(self.model.parameters(), {})


class Validating(LeftInEval):
    def validate(self):
        self.model.eval()
        self.loss()
        self.model.train()


class NormFrozenLater(LeftInEval):
    def validate(self):
        self.model.body[1].eval()


class AlwaysInEval(Loop):
    def prepare(self):
        self.model.eval()


class NothingDependsOnTheMode(LeftInEval):
    def prepare(self):
        self.model.body[1] = nn.Dropout(0.0)


ORDINARY = [
    *(Loop, ClearedByModel, ClearedThroughData, ClearedByHand, Accumulating, AccumulatingOptimizer, TakingTurns),
    *(HeadByHand, MasterWeights, AllOnMasterWeights, WarmUpFromZero, Teacher, Closure, InBackward, WithoutGradients),
    *(Validating, NormFrozenLater, AlwaysInEval, NothingDependsOnTheMode, Overwritten),
    pytest.param(Scaled, marks=pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="none for a CPU")),
]


@pytest.mark.parametrize("loop", ORDINARY)
def test_an_ordinary_loop_is_quiet_and_unchanged(loop):
    guarded = loop()
    assert guarded.run() == []
    stock = loop()
    stock.run(guarded=False)
    assert all(map(torch.equal, guarded.model.state_dict().values(), stock.model.state_dict().values()))


def train_in_eval_mode(rank):
    model = loops.example().build_detector().eval()
    guard = Guard(model, output_dir="out")
    for batch in guard.steps(loops.torchvision_batches(steps=1)):
        model(*batch).values()


def test_a_detector_that_crashes_in_eval_mode_gets_its_cause(ranks):
    job = ranks(train_in_eval_mode, size=1)
    assert "model.train()" in job.stopped_by("update-ineffective").fix and "has no attribute 'values'" in job.output()


def on_ranks(rank, kind):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Sharded(Loop):
        def prepare(self):
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), SGD, lr=0.05)

    loop = {"swapped": SwappedHead, "sharded": Sharded}[kind]()
    loop.model = DistributedDataParallel(loop.model, gradient_as_bucket_view=True)
    loop.model.head = loop.model.module.head
    torch.manual_seed(rank)
    return [each.rule for each in loop.run()]


@pytest.mark.slow
def test_ranks_tell_it_once(ranks):
    job = ranks(on_ranks, "swapped")
    assert job.results == [["parameters-not-optimized"]] * 2 and job.outputs.count("[parameters-not-optimized]") == 1


@pytest.mark.slow
def test_a_sharded_optimizer_is_ordinary(ranks):
    assert ranks(on_ranks, "sharded").results == [[], []]


class SecondPhase(Loop):
    """Its second optimizer comes while the checks that have seen enough of the first one rest."""

    steps = 30

    def step(self, number):
        if number == 15:
            self.optimizer = SGD(self.model.parameters(), 0.01)
        if number < 15 or self.clears:
            self.optimizer.zero_grad()
        self.loss().backward()
        self.optimizer.step()


@pytest.mark.parametrize("clears", [False, True])
def test_a_later_optimizer_is_checked_at_once(clears):
    loop = SecondPhase()
    loop.clears = clears
    assert [each.message for each in loop.run()] == ([] if clears else [NeverCleared().run()[0].message])
