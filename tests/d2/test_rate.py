"""The learning rate is judged by the real optimizer and the real batch of an update, whatever the config says."""

import torch
from detectron2.data import build_detection_train_loader

from testing import detectors as d2


def accumulate(trainer, batches, steps):
    """Has each step run this many `batches`, and every so many `steps` update."""

    def run_step():
        for _ in range(batches):
            (sum(trainer.model(next(data)).values()) / (batches * steps)).backward()
        if trainer.iter % steps == 0:
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()

    data = iter(trainer.data_loader)
    trainer.run_step = run_step


def warnings_of(rank, shapes):
    d2.register(d2.shapes_records(shapes))

    def run(rate=0.02, images=1, batches=1, steps=1, optimizer=None):
        """`images` is the batch of rank 1. Rank 0 has one image, as the config says."""

        def loader(cfg):
            return build_detection_train_loader(cfg, total_batch_size=2 * (images if rank else 1))

        overrides = {"SOLVER.BASE_LR": rate, "SOLVER.MAX_ITER": steps + 2, "MODEL.MASK_ON": False}
        trainer = d2.build("hook", {**overrides, "SOLVER.CLIP_GRADIENTS.ENABLED": True}, loader=loader)
        trainer.checkpointer.save_to_disk = False
        if optimizer:
            trainer.optimizer = optimizer(trainer.model.parameters())
            trainer._hooks = [each for each in trainer._hooks if type(each).__name__ != "LRScheduler"]
        accumulate(trainer, batches, steps)
        trainer.train()
        found = trainer._hooks[-1].guard.findings
        return [f"{each.message}; {each.fix}" for each in found if each.rule == "learning-rate-suspect"]

    return {
        "too few": run(images=2),
        "not in the config": run(0.001, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.02)),
        "larger on another rank": run(images=4),
        "accumulated in a step": run(batches=3),
        "accumulated over steps": run(steps=3),
        "scaled by the script": run(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.0025)),
    }


def test_the_zoos_rate_with_few_images(ranks, shapes):
    told = "the learning rate is probably too high: each update has only"
    for results in ranks(warnings_of, shapes).results:
        assert {name: found for name, found in results.items() if found} == {
            "too few": [f"{told} 3 images; set SOLVER.BASE_LR to 0.00375"],
            "not in the config": [f"{told} 2 images; set the optimizer's learning rate to 0.0025"],
        }
