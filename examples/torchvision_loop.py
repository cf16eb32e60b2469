#!/usr/bin/env python3
"""Trains a small torchvision Faster R-CNN on shapes that it draws itself, with the guard on.

    torchrun --nproc-per-node 2 examples/torchvision_loop.py
    torchrun --nproc-per-node 2 examples/torchvision_loop.py --xywh    # the classic mistake: every rank stops

It runs on CPUs, or on one GPU a rank. The lines that differ from an unguarded loop are marked.
"""

import argparse
import os
import random

import torch
import torch.distributed as dist
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign, box_convert, box_iou
from torchvision.transforms.functional import to_tensor

from d2_ddp_guard import Guard, GuardedDDP  # guard

SIDE = 96
COLOURS = {1: (220, 70, 60), 2: (70, 190, 80), 3: (70, 110, 230)}  # label 0 is the background
Target = dict[str, torch.Tensor]


class Shapes(Dataset):
    """Discs, squares and triangles, one to a quarter of the image."""

    def __init__(self, seeds: range, *, xywh: bool = False) -> None:
        self.seeds, self.xywh = seeds, xywh

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
        draw = random.Random(self.seeds[index])
        picture = Image.new("RGB", (SIDE, SIDE), (40, 40, 40))
        pen, corners, labels = ImageDraw.Draw(picture), [], []
        for cell in draw.sample(range(4), draw.randint(2, 4)):
            label, side = draw.choice(list(COLOURS)), draw.randint(20, 40)
            x, y = (part * SIDE // 2 + draw.randint(0, SIDE // 2 - side) for part in divmod(cell, 2))
            box = (x, y, x + side, y + side)
            if label == 3:
                pen.polygon([(x, y + side), (x + side // 2, y), box[2:]], fill=COLOURS[label])
            else:
                (pen.ellipse if label == 1 else pen.rectangle)(box, fill=COLOURS[label])
            corners.append(box)
            labels.append(label)
        boxes = box_convert(torch.tensor(corners, dtype=torch.float32), "xyxy", "xywh" if self.xywh else "xyxy")
        return to_tensor(picture), {"boxes": boxes, "labels": torch.tensor(labels), "image_id": torch.tensor(index)}


def collate(samples: list[tuple[torch.Tensor, Target]]) -> tuple[list[torch.Tensor], list[Target]]:
    return [image for image, _ in samples], [target for _, target in samples]


def build_backbone() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1), (32, 32, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 32
    return backbone


def build_detector(num_classes: int = len(COLOURS) + 1) -> FasterRCNN:
    return FasterRCNN(
        build_backbone(),
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=AnchorGenerator(sizes=((24, 36),), aspect_ratios=((1.0,),)),
        rpn_post_nms_top_n_train=32,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], output_size=4, sampling_ratio=1),
        box_head=TwoMLPHead(32 * 4 * 4, 64),
        box_predictor=FastRCNNPredictor(64, num_classes),
    )


@torch.no_grad()
def recall(detector: nn.Module, device: torch.device) -> float:
    """The share of unseen objects that a confident detection of the right class overlaps by half."""
    unseen = Shapes(range(-32, 0))
    images, targets = collate([unseen[index] for index in range(len(unseen))])
    hits = []
    for found, target in zip(detector.eval()([image.to(device) for image in images]), targets, strict=True):
        right = (target["labels"][:, None] == found["labels"].cpu()) & (found["scores"].cpu() > 0.5)
        hits.append((right & (box_iou(target["boxes"], found["boxes"].cpu()) > 0.5)).any(dim=1))
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--output-dir", default="output/torchvision")
    parser.add_argument("--xywh", action="store_true", help="give the model COCO's boxes, where it wants corners")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")

    local_rank, on_gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.is_available()
    device = torch.device("cuda", local_rank) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)

    shapes = Shapes(range(1, 1 + 2 * args.steps * dist.get_world_size()), xywh=args.xywh)
    loader = DataLoader(shapes, batch_size=2, sampler=DistributedSampler(shapes), collate_fn=collate)
    model = GuardedDDP(build_detector().to(device), device_ids=[local_rank] if on_gpus else None)  # guard
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)

    guard = Guard(model, output_dir=args.output_dir)  # guard
    for step, (images, targets) in enumerate(guard.steps(loader), 1):  # guard
        images = [image.to(device) for image in images]
        targets = [{key: value.to(device) for key, value in target.items()} for target in targets]
        losses = model(images, targets)
        loss = sum(losses.values())
        optimizer.zero_grad()
        loss.backward()
        guard.after_backward(losses)  # guard
        optimizer.step()
        if step % 25 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if dist.get_rank() == 0:
        print(f"recall on unseen images: {recall(model.module, device):.2f}", flush=True)
    guard.close()  # guard
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
