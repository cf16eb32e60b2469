"""Real Lightning, under both names, with the callback and with `install()`."""

import os
import sys
from importlib import import_module

import pytest
import torch

pytest.importorskip("lightning.pytorch")
pytest.importorskip("pytorch_lightning")

from d2_ddp_guard import install
from d2_ddp_guard.lightning import GuardCallback
from testing import loops, own_checks, unedited
from testing.commands import Command
from testing.jobs import ENVIRONMENT, free_port, headlines

pytestmark = pytest.mark.trainers


def module_for(package, fault, *, sets=False, manual=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = unedited.with_fault(unedited.SetPredictor(), fault) if sets else unedited.detector(fault)
            self.criterion, self.automatic_optimization = unedited.SetCriterion(), not manual

        def training_step(self, batch, batch_idx):
            images, targets = batch
            losses = self.criterion(self.model(images), targets) if sets else self.model(images, targets)
            self.log("loss", loss := sum(losses.values()), batch_size=2, sync_dist=True)
            if not manual:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            return self.optimizers().step()

        def validation_step(self, batch, batch_idx):
            self.model(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Module()


def fit(rank, way, fault="", name="lightning.pytorch", *, size=2, kind=(), checks=(), **options):
    package = import_module(name)
    if way == "install":
        install(checks=checks)
    os.environ.update(LOCAL_RANK=str(rank))
    module = module_for(package, fault, **dict.fromkeys(kind, True))
    options = {"strategy": "ddp" if size > 1 else "auto", "max_epochs": 1, "num_sanity_val_steps": 1, **options}
    trainer = package.Trainer(
        accelerator="cpu",
        devices=size,
        default_root_dir="out",
        callbacks=[GuardCallback(checks=checks)] * (way == "callback"),
        logger=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
        **options,
    )
    data = unedited.loader(fault, rank if size > 1 else 1, fractions="sets" in kind)
    trainer.fit(module, data, unedited.loader(count=2))
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    return loops.weights(module), sorted(saved["callbacks"])


@pytest.fixture
def fits(ranks):
    def run(*arguments, size=2, **options):
        return ranks(fit_with, arguments, {"size": size, **options}, size=size, joined=False, leave_together=False)

    return run


def fit_with(rank, arguments, options):
    return fit(rank, *arguments, **options)


@pytest.mark.parametrize(
    ("way", "name", "options"),
    [
        ("callback", "lightning.pytorch", {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "max_epochs": 2}),
        ("install", "pytorch_lightning", {"kind": ["sets"], "precision": "bf16-mixed", "size": 1}),
        ("install", "lightning.pytorch", {"kind": ["manual"], "strategy": "ddp_find_unused_parameters_true"}),
    ],
)
def test_a_healthy_fit_gives_stocks_weights_and_checkpoint(fits, way, name, options):
    job = fits(way, "", name, **options)
    assert job.results == fits("stock", "", name, **options).results
    assert job.rules() == ["not-checked"] * ("manual" in options.get("kind", ()))
    assert "boxes and labels, losses" in job.output() and "no warning" in job.output()


def test_an_unused_layer_is_named_and_trained_through(fits):
    assert fits("stock", "unused").crashed_with("parameters that were not used")
    job = fits("install", "unused")
    assert job.results[0] == job.results[1] and "model.spare" in job.finding("unused-parameters").message


@pytest.mark.parametrize(("way", "kind"), [("callback", []), ("install", ["sets"]), ("callback", ["manual"])])
def test_a_nan_is_traced_to_its_rank_and_image(fits, way, kind):
    finding = fits(way, "nan", "pytorch_lightning", kind=kind).stopped_by("loss-not-finite")
    images = [104, 105] if "manual" in kind else [105]  # such a step cannot be run again
    assert (finding.rank, finding.iteration, [each["image_id"] for each in finding.examples]) == (1, 2, images)


@pytest.mark.parametrize(("fault", "rule"), [("label", "num-classes-too-small"), ("xywh", "bbox-mode-mismatch")])
def test_wrong_targets_are_found_inside_the_training_step(fits, fault, rule):
    fits("callback", fault, size=1).stopped_by(rule)


SCRIPT = """
import sys, lightning as L, torch
from testing import unedited

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = unedited.detector()
    def training_step(self, batch, _):
        return sum(self.model(*batch).values())
    def train_dataloader(self):
        return unedited.loader("nan", self.global_rank)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

if __name__ == "__main__":
    L.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], use_distributed_sampler=False).fit(Module())
"""


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_ranks_that_lightning_starts_itself(tmp_path, strategy):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = Command(tmp_path, "-m", "d2_ddp_guard", "run", "--", sys.executable, "train.py", strategy)
    assert command.finish() == 1 and headlines("\n".join(command.output.splitlines()[-25:]))[-1] == "loss-not-finite"


def fit_after_a_failure(rank):
    install()
    module = module_for(package := import_module("lightning.pytorch"), "")
    module.on_train_batch_end = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        package.Trainer(accelerator="cpu", logger=False, default_root_dir="out").fit(module, unedited.loader())
    fit(rank, "install", "nan", size=1)


def test_a_fit_after_one_that_raised_is_guarded_too(ranks):
    job = ranks(fit_after_a_failure, size=1)
    assert job.codes == [1] and job.errors()[-1].rule == "loss-not-finite"


@pytest.mark.parametrize("way", ["callback", "install"])
def test_a_check_of_the_users_own(fits, way):
    job = fits(way, size=1, checks=[own_checks.Impatient()])
    assert job.codes == [1] and [each.rule for each in job.errors()] == ["third-step"], job.outputs


LONE_COLLECTIVE = """
import lightning as L, torch, torch.distributed as dist
from d2_ddp_guard.distributed.stopping import deadlocks

deadlocks.BLOCKED_FOR = 0.4

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def on_train_start(self):
        self.spare = dist.new_group()

    def training_step(self, batch, index):
        if (index, self.global_rank) == (2, 0):
            dist.all_reduce(torch.ones(1), group=self.spare)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

loader = torch.utils.data.DataLoader(torch.randn(32, 4), 2)
L.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False).fit(Module(), loader)
"""


def test_a_deadlock_is_proved_although_lightning_watches_its_ranks_from_a_thread(tmp_path):
    (tmp_path / "train.py").write_text(LONE_COLLECTIVE)
    environment = {**ENVIRONMENT, "MASTER_PORT": str(free_port())}
    command = Command(tmp_path, "-m", "d2_ddp_guard", "run", "--", sys.executable, "train.py", environment=environment)
    assert command.finish(90) != 0 and headlines(command.output)[-1] == "collective-mismatch", command.output
