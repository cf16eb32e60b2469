"""The guard's checks before the first step, on a set of COCO train2017's size, against building stock's loader."""

import os
import time
from pathlib import Path
from typing import Any

from detectron2.data.datasets import register_coco_instances
from PIL import Image

from benchmarks import check
from benchmarks.overhead import runs
from d2_ddp_guard.integrations.d2.driver import Detectron2Driver
from testing.stepping import stepping

_LINKS_TO_A_FILE = 30_000


def main() -> None:
    runs.on_ranks(1, _measure)


def _generate(folder: Path) -> str:
    path = str(folder / "coco.json")
    check.generate(path, "full")
    (folder / "jpegs").mkdir()
    for number in range(check.IMAGES):
        image, first = (folder / "jpegs" / f"{each:012}.jpg" for each in (number, number - number % _LINKS_TO_A_FILE))
        Image.new("RGB", (640, 480)).save(image) if image == first else os.link(first, image)
    register_coco_instances(path, {}, path, str(folder / "jpegs"))
    return path


def _measure(data: str) -> None:
    name, seconds = _generate(Path(data).parent), {}

    def timed(owner: Any, method: str) -> None:
        function = getattr(owner, method)

        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            seconds[method] = time.perf_counter() - start
            return result

        setattr(owner, method, staticmethod(call) if owner is runs.Trainer else call)

    timed(runs.Trainer, "build_train_loader")
    timed(Detectron2Driver, "start")
    file, overrides = runs.R50_REAL
    with stepping(runs.build(name, (file, {**overrides, "MODEL.ROI_HEADS.NUM_CLASSES": 80}), guarded=True)):
        ours, stock = seconds["start"], seconds["build_train_loader"]
    runs.say(f"start-up checks: {ours:.1f} s, {ours / stock:.2f} of the {stock:.1f} s that stock takes to load the set")
