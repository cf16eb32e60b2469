"""`install()` where backward runs on autograd's device thread, and a scaler is never shown to the guard."""

import torch

from d2_ddp_guard import install
from testing import gpus
from testing.gpu_loop import Loop
from tests.gpu.outcomes import assert_quiet


class Branching(Loop):
    stock_finds_unused = True

    def edit(self, batch):
        batch["skips_branch"] = self.at(1, rank=1)


class Spoilt(Loop):
    def edit(self, batch):
        batch["counts"][2] *= not self.at(3, rank=1)


def before_and_after(rank):
    gpus.join(rank)
    options = {"guarded": False, "precision": torch.float16, "scale": 2.0**24}
    stock = Branching(**options).train(8)
    install(output_dir="out", ignore=["unused-parameters"])
    Branching.stock_finds_unused = False
    assert Branching(**options).train(8) == stock and stock.scale < options["scale"]


def test_an_unedited_loop_trains_as_stock_does_with_the_flag_on(ranks):
    job = ranks(before_and_after)
    assert_quiet(job)
    assert "guarding Net on 2 ranks" in job.output()


def spoilt(rank):
    install(output_dir="out")
    gpus.join(rank)
    Spoilt(guarded=False).train()


def test_a_bad_loss_is_blamed_on_its_rank(ranks):
    finding = ranks(spoilt).stopped_by("loss-not-finite")
    assert (finding.rank, finding.iteration, list(finding.examples)) == (1, 3, [{"image_in_batch": 2}])


class Detector(torch.nn.Linear):
    def forward(self, images, targets):
        boxes = torch.cat([each["boxes"] for each in targets])
        return {"loss": (super().forward(torch.stack(images).flatten(1)) - boxes).abs().mean()}


def capture_a_step(rank):
    gpus.join(rank, None)
    install(output_dir="out")
    model = Detector(3 * 16 * 16, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    images = [torch.rand(3, 16, 16, device="cuda")] * 2
    targets = [{"boxes": torch.tensor([[1.0, 1, 9, 9]]).cuda(), "labels": torch.ones(1, dtype=torch.long).cuda()}] * 2
    counts = []
    for is_captured in (False, False, True):
        torch.cuda.is_current_stream_capturing = lambda answer=is_captured: answer  # the simulator has no graphs
        with gpus.reads() as reads:
            sum(model(images, targets).values()).backward()
            optimizer.step()
        counts.append(len(reads))
    torch.cuda.is_current_stream_capturing = bool
    return counts[1] > 0, counts[2]


def test_nothing_is_read_while_a_step_is_captured(ranks):
    assert ranks(capture_a_step, size=1).results == [(True, 0)]
