"""What only real devices can show."""

import pytest
import torch

from testing.commands import TRAIN_NET, Command, training
from testing.jobs import headlines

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


@pytest.mark.parametrize("amp", [False, True])
def test_a_diverged_run_is_diagnosed_and_can_be_replayed_on_the_cpu(shapes, tmp_path, amp):
    overrides = ["MODEL.DEVICE", "cuda", "SOLVER.AMP.ENABLED", amp, "SOLVER.CLIP_GRADIENTS.ENABLED", False]
    run = Command(tmp_path, TRAIN_NET, *training(shapes, *overrides, "SOLVER.BASE_LR", 1e4, flags=ON_GPUS))
    assert run.finish(600) == 1 and "learning rate is too high" in run.output, run.output
    replay = Command(tmp_path / "replay", "-m", "d2_ddp_guard", "replay", tmp_path / "out")
    assert replay.finish(600) in (0, 1) and "ran on a GPU" in replay.output, replay.output


def test_doctor(tmp_path):
    doctor = Command(tmp_path, "-m", "d2_ddp_guard", "doctor")
    assert doctor.finish(600) == 0 and "ok      rotated IoU on cuda:0" in doctor.output, doctor.output
