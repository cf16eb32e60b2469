"""Small detectors and targets in the styles of torchvision, maskrcnn-benchmark and CenterPoint."""

import runpy
from functools import cache
from types import SimpleNamespace

import torch
from torch import nn

from testing.jobs import ROOT


@cache
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "torchvision_loop.py")))


def torchvision_batches(rank=0, steps=3, **options):
    shapes = example().Shapes(range(100 * rank, 100 * rank + 2 * steps), **options)
    return [example().collate([shapes[2 * step], shapes[2 * step + 1]]) for step in range(steps)]


class BoxList:
    """The interface of maskrcnn-benchmark's, which does not build against a current torch."""

    def __init__(self, bbox, size, mode="xyxy", **fields):
        self.bbox, self.size, self.mode, self.extra_fields = bbox, size, mode, fields

    def get_field(self, name):
        return self.extra_fields[name]

    def __getitem__(self, rows):
        fields = {name: value[rows] for name, value in self.extra_fields.items()}
        return BoxList(self.bbox[rows], self.size, self.mode, **fields)


def boxlist_batches(rank=0, steps=3, **options):
    return [
        (
            SimpleNamespace(tensors=torch.stack(images)),
            [BoxList(each["boxes"] - torch.tensor([0, 0, 1, 1]), (96, 96), labels=each["labels"]) for each in targets],
            None,
        )
        for images, targets in torchvision_batches(rank, steps, **options)
    ]


class BoxListDetector(nn.Module):
    """Predicts the class and the log size of an image's objects."""

    def __init__(self, layer=None):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.layer, self.predictor = nn.Conv2d(3, 8, 8, 8), layer or nn.Identity(), nn.Linear(8, 4 + 2)

    def forward(self, images, targets):
        outputs = self.predictor(self.layer(self.backbone(images.tensors).mean(dim=(2, 3))))
        rows = torch.cat([output.expand(len(each.bbox), -1) for output, each in zip(outputs, targets, strict=True)])
        boxes, labels = torch.cat([each.bbox for each in targets]), [each.get_field("labels") for each in targets]
        return {
            "loss_classifier": nn.functional.cross_entropy(rows[:, :4], torch.cat(labels)),
            "loss_box_reg": (rows[:, 4:] - (boxes[:, 2:] - boxes[:, :2] + 1).log()).square().mean(),
        }


def scenes(rank=0, steps=3):
    """Rows of x, y, z, three sizes, a yaw, a velocity that may be unknown, and a class from 1; padded with zeros."""
    batches = []
    for step in range(steps):
        generator = torch.Generator().manual_seed(100 * rank + step)
        rows = torch.randn(2, 5, 10, generator=generator)
        rows[..., 3:6] = rows[..., 3:6].exp()
        rows[..., 9] = torch.randint(1, 3, (2, 5), generator=generator)
        rows[:, 0, 7:9], rows[:, 3:] = float("nan"), 0
        metadata = [{"token": f"scene-{rank}-{step}-{index}"} for index in range(2)]
        batches.append(
            {"voxels": torch.randn(2, 8, generator=generator), "gt_boxes_and_cls": rows, "metadata": metadata}
        )
    return batches


class CenterHead(nn.Module):
    """One task for each class, and one loss for each task."""

    def __init__(self, *, spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.tasks = nn.ModuleList([nn.Linear(8, 3), nn.Linear(8, 3)])
        if spare:
            self.neck = nn.Sequential(nn.Linear(8, 8))

    def forward(self, example, return_loss=True):
        rows, losses = example["gt_boxes_and_cls"], []
        for label, task in enumerate(self.tasks, 1):
            sizes = task(example["voxels"])[:, None].expand(-1, rows.shape[1], -1)
            chosen = rows[..., -1] == label
            losses.append((sizes[chosen] - rows[chosen][:, 3:6].log()).abs().sum())
        return {"loss": losses}


def weights(model):
    return {name: value.numpy().tobytes() for name, value in getattr(model, "module", model).state_dict().items()}
