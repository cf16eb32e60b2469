"""Schedules that never reach the learning rate."""

import pytest
from detectron2.config import instantiate

from d2_ddp_guard.core import YACS
from d2_ddp_guard.integrations.d2.config import LAZY, checks
from d2_ddp_guard.integrations.d2.preflight import schedule
from testing import detectors as d2
from tests.d2.helpers import assert_says, lazy_config

pytestmark = pytest.mark.usefixtures("empty_catalog")


@pytest.mark.parametrize(
    ("name", "warmup", "milestones", "said"),
    [
        ("WarmupCosineLR", 1000, (), "highest rate is 2e-06"),
        ("WarmupMultiStepLR", 1000, (200, 250), "highest rate is 1.99e-05"),
        ("WarmupMultiStepLR", 100, (0.6, 0.8), "never reaches SOLVER.BASE_LR"),
        ("WarmupMultiStepLR", 1000, (), None),  # the tutorial's: the warm-up is fitted into the run
        ("WarmupCosineLR", 100, (), None),
    ],
)
def test_a_schedule_that_never_reaches_the_rate(name, warmup, milestones, said):
    cfg = d2.config({"SOLVER.MAX_ITER": 300, "SOLVER.LR_SCHEDULER_NAME": name, "SOLVER.WARMUP_ITERS": warmup})
    cfg.SOLVER.STEPS = milestones
    scheduler = checks.stock_scheduler(cfg)
    assert_says(schedule.check_scheduler(scheduler, 0.002, 300, YACS), "learning-rate-suspect", said)
    rates = []
    for _ in range(299):
        scheduler.optimizer.step(), scheduler.step(), rates.extend(scheduler.get_last_lr())
    assert (max(rates) < 0.001) == bool(said)


@pytest.mark.parametrize(("length", "said"), [(1.0, "warmup_length"), (0.2, None)])
def test_the_schedule_of_a_lazy_config(length, said):
    multiplier = instantiate(lazy_config(f"lr_multiplier.warmup_length={length}").lr_multiplier)
    assert_says(schedule.check_scheduler(multiplier, 0.002, 400, LAZY), "learning-rate-suspect", said)
