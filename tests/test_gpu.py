"""What only real devices can show."""

import pytest
import torch

from tests.support.commands import TRAIN_NET, Command, training
from tests.support.jobs import headlines

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
ON_GPUS = ["--guard", "--num-gpus", min(torch.cuda.device_count(), 2)]


@pytest.mark.parametrize("amp", [False, True])
def test_a_healthy_run_raises_no_alarm(shapes, tmp_path, amp):
    overrides = ["MODEL.DEVICE", "cuda", "SOLVER.MAX_ITER", 30, "SOLVER.AMP.ENABLED", amp]
    run = Command(tmp_path, TRAIN_NET, *training(shapes, *overrides, flags=ON_GPUS))
    assert run.finish(600) == 0 and set(headlines(run.output)) <= {"ranks-unbalanced"}, run.output


def test_a_bad_class_never_reaches_the_device(shapes, tmp_path):
    run = Command(
        tmp_path, TRAIN_NET, *training(shapes, "MODEL.DEVICE", "cuda", "MODEL.ROI_HEADS.NUM_CLASSES", 1, flags=ON_GPUS)
    )
    assert run.finish(600) == 1 and headlines(run.output) == ["num-classes-too-small"], run.output


def test_doctor(tmp_path):
    doctor = Command(tmp_path, "-m", "d2_ddp_guard", "doctor")
    assert doctor.finish(600) == 0 and "ok      rotated IoU on cuda:0" in doctor.output, doctor.output
