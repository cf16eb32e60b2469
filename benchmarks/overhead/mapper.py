"""Time for one sample, in the mapper that the hook installs and in the stock one inside it."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.utils.env import seed_all_rng
from PIL import Image

from benchmarks.overhead import runs
from benchmarks.spread import ratio
from d2_ddp_guard.integrations.d2 import private
from testing.stepping import stepping


def main() -> None:
    runs.on_ranks(1, _measure, "a 160-pixel PNG under the tiny config", runs.TINY, False)
    runs.on_ranks(1, _measure, "a 640x480 JPEG with 7 objects, resized to 800", runs.R50_REAL, True)


def _like_coco(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    with Image.open(record["file_name"]) as image:
        Image.fromarray(np.array(image.resize((640, 480)))).save(folder / "like_coco.jpg")
    objects = (record["annotations"] * 7)[:7]
    return {**record, "file_name": str(folder / "like_coco.jpg"), "width": 640, "height": 480, "annotations": objects}


def _measure(data: str, title: str, model: runs.Model, like_coco: bool) -> None:
    trainer = runs.build(data, model, guarded=True)
    with stepping(trainer):
        parts = private.take_apart(trainer.data_loader)
        ours: Any = parts.mappers[0]
        records = [_like_coco(parts.records[0], Path(data).parent)] if like_coco else list(parts.records)
        times: list[list[float]] = [[], []]
        for pair in range(600):
            for which in (0, 1) if pair % 2 else (1, 0):
                seed_all_rng(pair)
                start = time.perf_counter()
                (ours.mapper, ours)[which](records[pair // 2 % len(records)])
                times[which].append(time.perf_counter() - start)
    runs.say(f"the mapper, {title}: {ratio(times[1], times[0])}")
