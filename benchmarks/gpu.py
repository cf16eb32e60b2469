"""What the guard adds to a step of Mask R-CNN R50-FPN on one GPU: `make bench-gpu`.

A stock and a guarded model take turns, a few steps at a time. Within a turn nothing waits for the device but the
model and the guard themselves, so the cost of draining its queue is in the figure. Nothing is downloaded: weights
are random, and too slow a rate to change them keeps the work of both the same.
"""

import argparse
import importlib.util
import logging
import os
import runpy
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.spread import ratio
from d2_ddp_guard import Guard, GuardedDDP
from testing import gpus

ROOT = Path(__file__).resolve().parents[1]
_IMAGES, _OBJECTS, _BATCHES = 2, 8, 4
_RATE = 1e-9
Step = Callable[[], None]


@dataclass(frozen=True)
class Plan:
    pixels: int
    pairs: int
    steps: int
    """In a turn."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=800, help="an image's shorter side")
    parser.add_argument("--pairs", type=int, default=20, help="the turns that each model takes")
    parser.add_argument("--steps", type=int, default=4, help="the steps in a turn")
    plan = Plan(**vars(parser.parse_args()))
    if not torch.cuda.is_available():
        parser.exit(1, f"torch {torch.__version__} sees no GPU\n")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {_IMAGES} images a step at {plan.pixels} pixels")
    precisions = {"float32": False, "AMP": True}
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    for name, amp in precisions.items():
        _compare(f"torchvision, {name}", plan, *(_torchvision(plan, amp, guarded) for guarded in (False, True)))
    _compare("torchvision, AMP, stock against stock", plan, *(_torchvision(plan, True, False) for _ in range(2)))
    dist.destroy_process_group()
    if importlib.util.find_spec("detectron2"):
        for name, amp in precisions.items():
            _compare(f"detectron2, {name}", plan, *(_detectron2(plan, amp, guarded) for guarded in (False, True)))


def _compare(title: str, plan: Plan, first: AbstractContextManager[Step], second: AbstractContextManager[Step]) -> None:
    seconds: list[list[float]] = [[], []]
    with first as stock, second as ours:
        for step in (stock, ours):
            _turn(step, 3 * plan.steps)
        for pair in range(plan.pairs):
            for which in (0, 1) if pair % 2 else (1, 0):
                seconds[which].append(_turn((stock, ours)[which], plan.steps))
        reads = [_reads(step, plan.steps) for step in (stock, ours)]
    print(f"{title}: {ratio(seconds[1], seconds[0])}; {reads[1]:g} reads a step against {reads[0]:g}", flush=True)


def _turn(step: Step, steps: int) -> float:
    torch.manual_seed(0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def _reads(step: Step, steps: int) -> float:
    with gpus.reads() as places:
        for _ in range(steps):
            step()
    return len(places) / steps


@contextmanager
def _torchvision(plan: Plan, amp: bool, guarded: bool) -> Iterator[Step]:
    torch.manual_seed(0)
    detector = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None, min_size=plan.pixels)
    _as_in_fine_tuning(detector.backbone.body)
    model = (GuardedDDP if guarded else DistributedDataParallel)(detector.cuda(), device_ids=[0])
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], _RATE, momentum=0.9)
    scaler = torch.amp.GradScaler(init_scale=128.0, enabled=amp)
    guard = Guard(model, scaler=scaler if amp else None) if guarded else None
    source = cycle([_batch(plan.pixels) for _ in range(_BATCHES)])

    def step() -> None:
        """Not through `guard.steps`, whose step would stay open during the other model's turn."""
        if guard:
            guard._session.begin_step()
        images, targets = next(source)
        images = [image.cuda() for image in images]
        targets = [{name: each.cuda() for name, each in target.items()} for target in targets]
        with torch.autocast("cuda", enabled=amp):
            losses = model(images, targets)
        optimizer.zero_grad()
        scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        if guard:
            guard.after_backward(losses)
        scaler.step(optimizer)
        scaler.update()
        if guard:
            guard._session.end_step()

    with guard or nullcontext():
        yield step


def _as_in_fine_tuning(body: torch.nn.Module) -> None:
    """What torchvision does to pretrained weights: it freezes the norms, the stem and the first stage."""
    for parent in list(body.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.BatchNorm2d):
                frozen = FrozenBatchNorm2d(child.num_features)
                frozen.weight.fill_(0.5)  # or random weights would overflow float16
                setattr(parent, name, frozen)
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(not name.startswith(("conv1", "layer1")))


def _batch(pixels: int) -> tuple[list[torch.Tensor], list[dict[str, torch.Tensor]]]:
    height, width, targets = pixels, pixels * 4 // 3, []
    for _ in range(_IMAGES):
        corners = torch.rand(_OBJECTS, 2) * pixels / 2
        boxes = torch.cat([corners, corners + (0.1 + 0.4 * torch.rand(_OBJECTS, 2)) * pixels], dim=1).round()
        masks = torch.zeros(_OBJECTS, height, width, dtype=torch.uint8)
        for mask, (left, top, right, bottom) in zip(masks, boxes.long(), strict=True):
            mask[top:bottom, left:right] = 1
        targets.append({"boxes": boxes, "labels": torch.randint(1, 91, (_OBJECTS,)), "masks": masks})
    return [torch.rand(3, height, width) for _ in range(_IMAGES)], targets


@contextmanager
def _detectron2(plan: Plan, amp: bool, guarded: bool) -> Iterator[Step]:
    from detectron2.data.datasets import register_coco_instances

    from benchmarks.overhead import runs
    from testing.stepping import stepping

    file, overrides = runs.R50_REAL
    on_gpu = {"MODEL.DEVICE": "cuda", "INPUT.MIN_SIZE_TRAIN": [plan.pixels], "SOLVER.AMP.ENABLED": amp}
    on_gpu["DATALOADER.NUM_WORKERS"] = 2
    with tempfile.TemporaryDirectory() as folder:
        data = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))["generate"](Path(folder))
        register_coco_instances(str(data), {}, str(data), str(data.parent / "images"))
        trainer = runs.build(str(data), (file, {**overrides, **on_gpu}), guarded=guarded)
        with stepping(trainer) as step:
            yield step


if __name__ == "__main__":
    main()
