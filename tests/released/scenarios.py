"""Runs that write every kind of file, into the current folder: `python -m tests.released.scenarios NAME...`."""

import json
import math
import runpy
import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from d2_ddp_guard import Guard, GuardedDDP, GuardError
from tests.released import ROOT, SAMPLES

SHAPES = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))


def spoil(layer):
    with torch.no_grad():
        layer.weight.fill_(math.nan)


def loop():
    model = torch.nn.Linear(2, 1)
    with suppress(GuardError), Guard(model, output_dir="loop") as guard:
        for batch in guard.steps([torch.full((1, 2), math.nan)]):
            loss = model(batch).sum()
            loss.backward()
            guard.after_backward(loss)


def detectron2():
    """Boxes in the wrong format, which is let pass, then a NaN. Once with a yacs config, and once without."""
    from detectron2.config import get_cfg
    from detectron2.data.datasets import register_coco_instances
    from detectron2.engine import SimpleTrainer
    from detectron2.engine.hooks import CallbackHook

    from d2_ddp_guard import GuardedTrainer, GuardHook, add_guard_config

    annotations = SHAPES["generate"](Path("shapes"), images=12)
    register_coco_instances("shapes", {}, str(SHAPES["as_xyxy"](annotations, Path("xyxy.json"))), "shapes/images")
    cfg = get_cfg()
    add_guard_config(cfg)
    cfg.merge_from_file(ROOT / "configs" / "mask_rcnn_tiny_cpu.yaml")
    cfg.OUTPUT_DIR, cfg.DATASETS.TRAIN, cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.MAX_ITER = "yacs", ("shapes",), 2, 3
    cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN = (48,), 64
    cfg.GUARD.ENABLED, cfg.GUARD.WARN = True, ("bbox-mode-mismatch",)
    cfg.GUARD.DDP.FIND_UNUSED, cfg.GUARD.WATCHDOG.REPORT_AFTER, cfg.GUARD.WATCHDOG.ABORT_AFTER = "always", 99.0, 999.0
    Path("yacs").mkdir()
    trainer = GuardedTrainer(cfg)
    trainer.register_hooks([CallbackHook(after_step=lambda _: spoil(trainer.model.roi_heads.box_predictor.cls_score))])
    with suppress(GuardError):
        trainer.train()
    assert trainer.guard.findings

    simple = SimpleTrainer(trainer.model, [next(iter(trainer.data_loader))], trainer.optimizer)
    simple.register_hooks([GuardHook(output_dir="simple", ignore=["bbox-mode-mismatch"])])
    with suppress(GuardError):
        simple.train(0, 1)


def mmdet():
    from mmengine import Config
    from mmengine.runner import Runner

    SHAPES["generate"](Path("output/shapes"), images=4)
    cfg = Config.fromfile(ROOT / "configs" / "mmdet_retinanet_tiny_cpu.py")
    cfg.work_dir = "mmdet"
    runner = Runner.from_cfg(cfg)
    runner.model.bbox_head.retina_cls.register_forward_hook(lambda layer, inputs, output: output * math.nan)
    with suppress(GuardError):
        runner.train()


def wrapper():
    """Saves a wrapper, then loads and trains that one and the stored one."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = GuardedDDP(torch.nn.Linear(2, 1), find_unused="always")
    model(torch.ones(1, 2)).sum().backward()
    torch.save(model, "wrapper.pt")
    trained = {}
    # A later torch may look for attributes of stock DDP that an earlier one did not pickle.
    stored = [SAMPLES / "wrapper-torch2.10.pt"] if torch.__version__ < (2, 11) else []
    for path in [Path("wrapper.pt"), *stored]:
        loaded = torch.load(path, weights_only=False)
        before, optimizer = loaded.module.weight.detach().clone(), torch.optim.SGD(loaded.parameters(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            loaded(torch.ones(1, 2)).sum().backward()
            optimizer.step()
        trained[path.name] = {
            "is_guarded": type(loaded) is GuardedDDP,
            "has_learnt": torch.allclose(loaded.module.weight, before - 1, atol=1e-6),
            "findings": [each.rule for each in loaded.findings],
            "keeper": loaded.__getstate__()["keeper"],
        }
    Path("trained.json").write_text(json.dumps(trained))
    dist.destroy_process_group()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        {"loop": loop, "detectron2": detectron2, "mmdet": mmdet, "wrapper": wrapper}[name]()
