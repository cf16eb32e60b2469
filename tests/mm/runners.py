"""Real MMDetection runners on the tiny config, for use inside a rank."""

import copy
import json
import os
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from mmdet.datasets import CocoDataset
from mmdet.models import RetinaHead
from mmdet.registry import DATASETS, HOOKS, MODELS, OPTIM_WRAPPERS, TRANSFORMS
from mmdet.utils import register_all_modules
from mmengine import Config, MessageHub
from mmengine.hooks import Hook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import Runner, runner

from testing.jobs import ROOT

CONFIG = ROOT / "configs" / "mmdet_retinanet_tiny_cpu.py"
# What a config without model_wrapper_cfg gets, but for the device, which a CPU does not have.
STOCK_WRAPPER = {"type": "MMDistributedDataParallel", "device_ids": None, "broadcast_buffers": False}
SHRUNK = {
    "work_dir": "out",
    "log_level": "WARNING",
    "train_cfg.max_epochs": 2,
    "train_cfg.val_interval": 1,
    "default_hooks.checkpoint.interval": 1,
    "val_dataloader.dataset.indices": 2,
}

register_all_modules(init_default_scope=False)
runner.collect_env = dict  # it starts compilers to ask for their versions


def config(annotations, overrides=None, *, path=CONFIG):
    cfg = Config.fromfile(path)
    for loader in (cfg.train_dataloader, cfg.val_dataloader):
        loader.dataset.update(data_root=str(annotations.parent), ann_file=str(annotations))
    cfg.val_evaluator.ann_file = str(annotations)
    cfg.merge_from_dict(SHRUNK)
    for key, value in (overrides or {}).items():
        cfg.merge_from_dict({key: copy.deepcopy(value)})  # merging takes "_delete_" out
    if dist.is_initialized():
        os.environ["LOCAL_RANK"], cfg.launcher = str(dist.get_rank()), "pytorch"
    return cfg


def without_guard(cfg, *, keep_hook=False, **wrapper):
    cfg.model_wrapper_cfg = {**STOCK_WRAPPER, **wrapper}
    cfg.custom_hooks = [hook for hook in cfg.custom_hooks if keep_hook or hook["type"] != "GuardHook"]
    return cfg


def finish(cfg):
    """Trains, and returns the weights and the random state."""
    model = Runner.from_cfg(cfg).train()
    draws = np.array([random.random(), np.random.rand(), torch.rand(()).item()])
    state = getattr(model, "module", model).state_dict()
    return {**{name: value.numpy().tobytes() for name, value in state.items()}, "random state": draws.tobytes()}


def rewritten(annotations, change, name="changed.json"):
    coco = json.loads(annotations.read_text())
    change(coco)
    path = Path(f"{dist.get_rank() if dist.is_initialized() else 0}", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(coco))
    return str(path)


def before_packing(cfg, **transform):
    cfg.train_dataloader.dataset.pipeline.insert(-1, transform)


def is_now(rank, iteration):
    now = dist.get_rank() if dist.is_initialized() else 0, MessageHub.get_current_instance().get_info("iter")
    return now == (rank, iteration)


@MODELS.register_module()
class FaultyHead(RetinaHead):
    def __init__(self, fault, **keywords):
        super().__init__(**keywords)
        self.fault = fault
        if fault == "unused layer":
            self.fc1 = torch.nn.Linear(4, 4)

    def loss_by_feat(self, *arguments, **keywords):
        losses = super().loss_by_feat(*arguments, **keywords)
        if self.fault == "NaN metric":
            losses["acc"] = torch.tensor(float("nan"))
        if self.fault == "NaN loss" and is_now(1, 4):
            losses["loss_bbox"][1] = losses["loss_bbox"][1] * float("nan")
        if self.fault == "NaN gradient" and is_now(1, 4):
            losses["loss_extra"] = (0 * self.retina_reg.bias).abs().sqrt().sum()
        if self.fault == "exception" and is_now(1, 4):
            raise KeyError("in the head")
        return losses


@TRANSFORMS.register_module()
class Spoil:
    """On the last rank, in the fifth sample."""

    def __init__(self, how):
        self.how, self.calls = how, 0

    def __call__(self, results):
        self.calls += 1
        if self.calls == 5 and (not dist.is_initialized() or dist.get_rank() == 1):
            if self.how == "label":
                results["gt_bboxes_labels"][0] = 7
            elif self.how == "NaN box":
                results["gt_bboxes"].tensor[0, 0] = float("nan")
            elif self.how == "exception":
                raise OSError("in the pipeline")
        return results


@TRANSFORMS.register_module()
class OneClass:
    def __call__(self, results):
        results["gt_bboxes_labels"] *= 0
        return results


@TRANSFORMS.register_module()
class Noise:
    def __call__(self, results):
        results["img"] = results["img"] + np.uint8(np.random.randint(3) + random.randrange(2))
        return results


@DATASETS.register_module()
class OwnDataset(CocoDataset):
    def __init__(self, xywh=False, **keywords):
        self.xywh = xywh
        super().__init__(**keywords)

    def parse_data_info(self, raw):
        info = super().parse_data_info(raw)
        for each in info["instances"] if self.xywh else ():
            x0, y0, x1, y1 = each["bbox"]
            each["bbox"] = [x0, y0, x1 - x0, y1 - y0]
        return info


@HOOKS.register_module()
class FailInValidation(Hook):
    def before_val_iter(self, runner, **_):
        if runner.rank == 1:
            raise ValueError("in validation")


@OPTIM_WRAPPERS.register_module()
class AmpOnCpu(AmpOptimWrapper):
    """AmpOptimWrapper's own backward and step. It refuses a CPU, where this torch's scaler is off in any case."""

    def __init__(self, **keywords):
        OptimWrapper.__init__(self, **keywords)
        self.loss_scaler, self._scale_update_param = torch.cuda.amp.GradScaler(enabled=False), None

    optim_context = OptimWrapper.optim_context
