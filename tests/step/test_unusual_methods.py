"""Methods that look like a fault for a while train as they do without the guard. Their faulty twins do not."""

import copy
import math

import pytest
import torch
import torch.distributed as dist

from d2_ddp_guard import Guard, GuardError
from d2_ddp_guard.step.range_test import RateRamp
from testing import ways

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def train_sharpness_aware(rank, way):
    guard_of, model = ways.prepare(way), ways.wrapped(ways.Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for x in guard_of(model).steps(ways.batches(10)):
        with model.no_sync():
            ways.loss_of(model, x).backward()
        climbs = [(each, each.grad) for each in model.parameters()]
        optimizer.zero_grad()
        for each, climb in climbs:
            each.data += climb
        ways.loss_of(model, x).backward()
        for each, climb in climbs:
            each.data -= climb  # which leaves the replicas apart by rounding
        optimizer.step()
        optimizer.zero_grad()
    return ways.weights(model)


def test_sharpness_aware_training_is_no_drift(as_stock):
    assert as_stock(train_sharpness_aware).rules() == []


def train_locally(rank, way, averages, nan_at=None):
    guard_of, model = ways.prepare(way), ways.wrapped(ways.Net())
    optimizer, guard = torch.optim.SGD(model.parameters(), 0.05), guard_of(model)

    def average(tensors):
        for each in tensors:
            dist.all_reduce(each.data.div_(2))

    for _ in range(3):
        for x in guard.steps(ways.batches(2 + rank * (averages == "weights"), nan_at)):
            optimizer.zero_grad()
            with model.no_sync():
                ways.loss_of(model, x).backward()
            if averages == "gradients":
                average(each.grad for each in model.parameters())
            optimizer.step()
        if averages == "weights":
            average(model.parameters())
    return ways.weights(model)


def test_local_sgd_may_take_uneven_steps_and_gets_one_warning(as_stock):
    job = as_stock(train_locally, "weights", deadline=30)
    assert [(each.rule, each.severity) for each in job.findings()] == [("replicas-drifted", "warning")]


def test_gradients_that_are_averaged_by_hand_are_no_drift(as_stock):
    assert as_stock(train_locally, "gradients").rules() == []


def test_a_bad_local_step_still_stops_every_rank(ranks, way):
    assert ranks(train_locally, way, "weights", 1).stopped_by(ways.RULE_FOR_NAN[way]).rank == 1


class Clamping(torch.optim.Adam):
    def step(self, closure=None):
        torch.nn.utils.clip_grad_value_(self.param_groups[0]["params"], 1.0)
        return super().step(closure)


def train_with_a_bad_gradient(rank, way, value, mender):
    guard_of, model = ways.prepare(way), ways.wrapped(net := ways.Net())
    optimizer = (Clamping if mender == "subclass" else torch.optim.Adam)(model.parameters(), 0.01)
    if mender == "hook":
        optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_(model.parameters(), 1.0))
    seen_by_hook, before = [], None
    optimizer.register_step_post_hook(lambda *_: seen_by_hook.append(ways.weights(net)))
    try:
        for index, x in enumerate(guard_of(model).steps(ways.batches(4))):
            optimizer.zero_grad()
            with net.layers[2].bias.register_hook(lambda each, index=index: each + (value if index == 2 else 0)):
                ways.loss_of(model, x).backward()
            before = ways.weights(net), repr(optimizer.state_dict())
            optimizer.step()
    except GuardError as stop:
        return stop.findings[0].rule, len(seen_by_hook), before == (ways.weights(net), repr(optimizer.state_dict()))
    return ways.weights(net), all(each.isfinite().all() for each in net.parameters())


@pytest.mark.parametrize(("mender", "size"), [("subclass", 2), ("hook", 1)])
def test_a_gradient_that_the_optimizer_mends_is_no_fault(as_stock, mender, size):
    job = as_stock(train_with_a_bad_gradient, math.inf, mender, size=size)
    assert job.results[0][1] and job.rules() == []


@pytest.mark.parametrize(("mender", "size"), [("subclass", 2), ("hook", 1), (None, 1)])
def test_one_that_it_does_not_mend_stops_the_run_with_everything_as_before(ranks, way, mender, size):
    assert not ranks(train_with_a_bad_gradient, ways.STOCK, math.nan, mender, size=1).results[0][1]
    job = ranks(train_with_a_bad_gradient, way, math.nan, mender, size=size)
    assert job.results == [("gradient-not-finite", 2, True)] * size


GEOMETRIC = [1e-5 * 1e8 ** (step / 59) for step in range(60)]


def find_the_rate(rank, way, rates, restores=True, breaks=False, nan_at=None, **settings):
    guard_of, net = ways.prepare(way, **settings), ways.Net()
    net.layers.insert(1, torch.nn.BatchNorm1d(8))
    model = ways.wrapped(net)
    start, optimizer, guard = copy.deepcopy(net.state_dict()), torch.optim.SGD(net.parameters(), 1), guard_of(model)
    for x, rate in zip(guard.steps(ways.batches(len(rates))), rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        if not (loss := ways.loss_of(model, x)).isfinite() and breaks:
            break
        loss.backward()
        optimizer.step()
    assert not loss.isfinite()
    if restores:
        net.load_state_dict(start)
    return ways.fit(model, guard.steps(ways.batches(8, nan_at=nan_at)))


def test_a_bad_batch_after_a_range_test_is_not_put_down_to_the_rate(ranks, way):
    [finding] = ranks(find_the_rate, way, GEOMETRIC, nan_at=2, size=1).errors()
    assert "the batch itself holds NaN or infinite values" in finding.evidence and "rate" not in finding.message


@pytest.mark.parametrize(("options", "size"), [({}, 2), ({"breaks": True}, 1), ({"on_bad_step": "skip"}, 1)])
def test_a_range_test_needs_no_setting(as_stock, options, size):
    job = as_stock(find_the_rate, GEOMETRIC, size=size, **options)
    severities = {each.severity for each in job.findings()}
    assert severities == ({"warning"} if "on_bad_step" in options else set() if options else {"note"})


def test_a_range_test_that_leaves_its_weights_spoilt_is_stopped_at_the_next_update(ranks, way):
    job = ranks(find_the_rate, way, GEOMETRIC, restores=False, size=1)
    assert job.codes == [1] and job.errors()[0].iteration == len(GEOMETRIC)


def warm_up_exponentially(rank, way):
    guard_of, model = ways.prepare(way), ways.wrapped(ways.Net())
    optimizer, guard = torch.optim.SGD(model.parameters(), 1), guard_of(model)
    for index, x in enumerate(guard.steps(ways.batches(20))):
        optimizer.param_groups[0]["lr"] = 1e-5 * 1000 ** (index / 19)
        optimizer.zero_grad()
        ways.loss_of(model, x * torch.nan if (index, rank) == (15, 1) else x).backward()
        optimizer.step()


def test_a_bad_batch_in_an_exponential_warm_up_is_no_range_test(ranks, way):
    job = ranks(warm_up_exponentially, way)
    assert job.codes == [1, 1] and (job.errors()[0].rank, job.errors()[0].iteration) == (1, 15)


class MendsTheFirst(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["params"][0].grad.nan_to_num_(0, 0, 0)
        super().step()


def overflow_after_many_mended_updates(rank, way, sign):
    guard_of, net = ways.prepare(way), ways.Net()
    optimizer, guard = MendsTheFirst(net.parameters(), 0.01), guard_of(net)
    first, *_, last = net.parameters()
    with pytest.raises(GuardError):
        for index, x in enumerate(guard.steps(ways.batches(15))):
            optimizer.zero_grad()
            steep = [(each - each.detach()).sqrt().sum() for each in ([first, last] if index == 13 else [first])]
            (ways.loss_of(net, x) + sign * sum(steep)).backward()
            optimizer.step()
    assert index == 13 and all(each.isfinite().all() for each in net.parameters())


@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinity_of_either_sign_is_taken_back_however_many_updates_were_mended(ranks, way, sign):
    assert ranks(overflow_after_many_mended_updates, way, sign, size=1).codes == [0]


def test_a_warm_up_that_diverges_is_no_range_test(ranks, way):
    job = ranks(find_the_rate, way, [0.001 + step / 2 for step in range(60)], size=1)
    assert "learning rate" in job.stopped_by("training-diverged").message


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        (GEOMETRIC, True),
        ([rate for rate in (1e-4, 3e-4, 1e-3, 3e-3, 1e-2) for _ in range(20)], True),
        ([0.1] * 50 + GEOMETRIC, True),
        (GEOMETRIC + GEOMETRIC[-1:] * 4, False),
        ([*GEOMETRIC, 0.01], False),
        (GEOMETRIC[:5], False),
        ([0.0, *(step / 1000 for step in range(1, 1000))], False),
        ([(step / 1000) ** 2 for step in range(1000)], False),
        ([1.001 - math.cos(step / 400) for step in range(1000)], False),
    ],
)
def test_which_schedules_are_range_tests(rates, expected):
    ramp = RateRamp()
    for step, rate in enumerate(rates):
        ramp.note(rate, step)
    assert ramp.is_range_test(len(rates)) == expected


def train_with_an_infinite_constant(rank, way):
    guard_of, net = ways.prepare(way), ways.Net()
    optimizer, guard = torch.optim.SGD(net.parameters(), 0.05), guard_of(net)
    for x in guard.steps(ways.batches(30)):
        optimizer.zero_grad()
        (loss := ways.loss_of(net, x) + math.inf).backward()
        guard.after_backward(loss)
        optimizer.step()
    return ways.weights(net)


def test_a_loss_that_is_not_finite_and_has_sound_gradients_never_stops_the_run(as_stock):
    job = as_stock(train_with_an_infinite_constant, size=1)
    assert {(each.rule, each.severity) for each in job.findings()} == {("loss-not-finite", "warning")}
    assert "stopped learning" not in job.output()


def alternate(rank):
    ways.prepare(ways.INSTALLED)
    maker, critic = ways.wrapped(torch.nn.Linear(4, 4)), ways.wrapped(ways.Net())
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.01) for each in (critic, maker)}
    for x in ways.batches(4):
        for trained, optimizer in optimizers.items():
            for each in optimizers:
                each.requires_grad_(each is trained)
            optimizer.zero_grad()
            critic(maker(x)).mean().backward()
            optimizer.step()


def test_a_model_that_is_frozen_in_turn_is_guarded_once(ranks):
    job = ranks(alternate)
    assert job.codes == [0, 0] and "on 2 ranks" in job.output() and "on 1 rank" not in job.output()


def test_a_bad_batch_in_a_geometric_warm_up_stops_the_run_also_after_an_empty_first_pass():
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(8, 1)).parameters(), 1e-8)
    with pytest.raises(GuardError, match="loss-not-finite"), Guard(model) as guard:
        assert not list(guard.steps([]))
        for step in guard.steps(range(70)):
            optimizer.param_groups[0]["lr"] = 1e-8 * 1.2**step
            optimizer.zero_grad()
            loss = model(torch.full((4, 8), float("nan") if step == 60 else 1.0)).square().mean()
            loss.backward()
            guard.after_backward(loss)
            optimizer.step()
    assert model.weight.isfinite().all()
