"""What the guard holds, in memory and on disk, over 10,000 steps that each bring a warning."""

import gc
import itertools
import tracemalloc
from pathlib import Path
from typing import Any

import torch
from detectron2.engine import HookBase, SimpleTrainer
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

import d2_ddp_guard
from benchmarks.overhead import runs
from d2_ddp_guard import GuardHook

_LOOKS = (1_000, 2_000, 10_000)


class _Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.used, self.spare = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": self.used(batch[0]["instances"].gt_boxes.tensor / 100).square().mean()}


def _batch(step: int) -> list[dict[str, Any]]:
    outside = Instances((32, 32), gt_boxes=Boxes(torch.tensor([[0.0, 0, 40 + step % 50, 8]])))
    return [{"file_name": f"{step}.png", "image": torch.zeros(3, 32, 32), "instances": outside}]


class _Look(HookBase):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def after_step(self) -> None:
        if self.trainer.iter + 1 in _LOOKS and comm.is_main_process():
            gc.collect()
            ours = tracemalloc.Filter(True, str(Path(d2_ddp_guard.__file__).parent / "*"))
            memory = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([ours]).traces)
            tensors = sum(isinstance(each, torch.Tensor) for each in gc.get_objects())
            disk = sum(each.stat().st_size for each in self._folder.rglob("*.rank0.*"))
            runs.say(
                f"after {self.trainer.iter + 1:6,} steps: {memory:,} bytes held, {tensors} tensors, {disk:,} on disk"
            )


def main() -> None:
    runs.on_ranks(2, _measure)


def _measure(data: str) -> None:
    model, folder = DistributedDataParallel(_Model()), Path(data).parent / "out"
    trainer = SimpleTrainer(model, map(_batch, itertools.count()), torch.optim.SGD(model.parameters(), lr=1e-3))
    trainer.register_hooks([GuardHook(output_dir=folder), _Look(folder)])
    if comm.is_main_process():
        tracemalloc.start()
    trainer.train(0, _LOOKS[-1])
