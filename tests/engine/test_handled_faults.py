"""What the script handles is a warning."""

import sys

import pytest
import torch
import torch.distributed as dist

from d2_ddp_guard import GuardError
from testing.jobs import headlines
from testing.scripts import Loop

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

needs_cpu_scaler = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch scales only on CUDA")
STYLES = ["before backward", "after backward", "zeroed", pytest.param("scaler", marks=needs_cpu_scaler)]


def handle(rank, guarded, style, bad=(2,), steps=5):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100) if style == "scaler" else None
    loop, guilty = Loop(guarded), dist.get_world_size() - 1 if dist.is_initialized() else 0
    for index in loop.guard.steps(range(steps)):
        loop.optimizer.zero_grad()
        loss = loop.model(torch.randn(4) * (float("nan") if index in bad and rank == guilty else 1)).sum()
        if style == "before backward" and index in bad:
            continue
        (scaler.scale(loss) if scaler else loss).backward()
        loop.guard.after_backward(loss)
        if style == "zeroed":
            for parameter in loop.net.parameters():
                parameter.grad.nan_to_num_(0.0)
        if scaler:
            scaler.step(loop.optimizer)
            scaler.update()
        elif torch.nn.utils.clip_grad_norm_(loop.net.parameters(), 9.0).isfinite():
            loop.optimizer.step()
    return loop.weights


@pytest.mark.parametrize("style", STYLES)
def test_a_bad_loss_that_reaches_no_weight_is_one_warning(like_stock, style):
    job = like_stock(handle, style)
    assert job.findings(0) == []
    assert [(each.rule, each.severity, each.iteration) for each in job.findings(1)] == [
        ("loss-not-finite", "warning", 2)
    ]


@pytest.mark.parametrize("style", STYLES)
def test_one_that_persists_is_said_to_have_stopped_the_learning(style, capsys):
    for last, is_said in ((25, False), (26, True)):
        assert handle(0, True, style, range(2, last + 1), 30) == handle(0, False, style, range(2, last + 1), 30)
        assert ("25 steps in a row" in capsys.readouterr().err) == is_said


def test_one_that_persists_because_the_weights_are_lost_is_an_error():
    loop = Loop()
    with pytest.raises(GuardError, match="weights hold NaN or infinity: weight") as stop:
        for _ in loop.guard.steps(range(30)):
            if loop.model(torch.ones(4)).isfinite():
                loop.net.weight.data[0, 0] = float("nan")
    assert stop.value.findings[0].iteration == 25


@pytest.mark.parametrize("is_told", [False, True])
def test_a_term_that_the_loop_leaves_out_of_its_sum_is_a_warning(is_told):
    loop = Loop()
    loop.net.register_forward_hook(lambda _, __, output: {"sound": output.sum(), "bad": output.sum() * float("nan")})
    for _ in loop.guard.steps(range(1)):
        losses = loop.model(torch.ones(4))
        sum(each for each in losses.values() if each.isfinite()).backward()
        if is_told:
            loop.guard.after_backward(losses)
        loop.optimizer.step()
    assert [(each.rule, each.severity) for each in loop.guard.findings] == [("loss-not-finite", "warning")]


def give_up_at_a_bad_loss(rank, how):
    loop = Loop()
    with loop.guard:
        for _ in loop.guard.steps(range(2)):
            loss = loop.model(torch.full((4,), float("nan") if rank else 1.0))
            dist.all_reduce(logged := loss.detach().clone())
            if how == "exits" and not logged.isfinite():
                sys.exit(1)
            assert loss.isfinite()
            loss.backward()


@pytest.mark.parametrize("how", ["asserts", "exits"])
def test_a_script_that_gives_up_at_a_bad_loss_is_told_its_cause(ranks, how):
    job = ranks(give_up_at_a_bad_loss, how, one_terminal=True)
    finding = job.finding("loss-not-finite", 1)
    assert job.codes == [1, 1] and "the batch itself holds NaN or infinite values" in finding.evidence
    assert "loss-not-finite" in headlines(job.output())


def pass_over_alone(rank):
    loop = Loop()
    for index in loop.guard.steps(range(5)):
        loop.optimizer.zero_grad()
        if loop.backward(float("nan") if (rank, index) == (1, 2) else 1).isfinite():
            loop.optimizer.step()


def test_a_rank_that_would_apply_what_another_passes_over_stops_the_run(ranks):
    assert ranks(pass_over_alone, deadline=30).stopped_by("gradient-not-finite").iteration == 2


def test_an_exception_that_the_script_raises_at_a_bad_loss_stays_its_own():
    loop = Loop()
    with pytest.raises(FloatingPointError), loop.guard:
        for _ in loop.guard.steps(range(2)):
            if not loop.model(torch.full((4,), float("nan"))).isfinite():
                raise FloatingPointError


def compile_first(rank, **settings):
    loop = Loop(**settings)
    torch.compile(lambda each: each + 1, backend="eager")(torch.ones(1))
    for index in loop.guard.steps(range(3)):
        loop.optimizer.zero_grad()
        loss = loop.model(torch.ones(4)).sum()
        (loss + (loss * 0 + (index != 1)).sqrt()).backward()
        loop.guard.after_backward(loss)
        loop.optimizer.step()
    return bool(loop.net.weight.isfinite().all())


def test_compiling_lets_no_bad_gradient_through(ranks):
    """On torch 2.1, it removes the optimizers' hooks."""
    assert ranks(compile_first, size=1).stopped_by("gradient-not-finite").iteration == 1
    assert ranks(compile_first, size=1, on_bad_step="skip").results == [True]
