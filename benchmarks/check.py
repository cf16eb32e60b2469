#!/usr/bin/env python3
"""Times `d2-guard check` on a generated file of COCO train2017's size, beside detectron2's loader and hotcoco.

Each run is a new process, so the times include start-up. hotcoco is left out unless it is installed.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

IMAGES, OBJECTS = 118_287, 860_001
CHECK = "import sys; from d2_ddp_guard.cli.main import main; sys.exit(main(['check', sys.argv[1]]) == 2)"
PEERS = {
    "hotcoco": "import sys, hotcoco; hotcoco.COCO(sys.argv[1]).healthcheck()",
    "detectron2": "import sys; from detectron2.data.datasets import load_coco_json; load_coco_json(sys.argv[1], "
    "'', 'x')",
}
VARIANTS = {
    "full": (IMAGES, OBJECTS, False),
    "one NaN": (IMAGES, OBJECTS, True),
    "half the size": (IMAGES // 2, OBJECTS // 2, False),
    "10,000 objects an image": (OBJECTS // 10_000, OBJECTS, False),
}


def generate(path: str, variant: str) -> None:
    import numpy as np

    images, objects, with_nan = VARIANTS[variant]
    draw = np.random.default_rng(0)
    shapes = []
    for _ in range(20_011):  # a prime, so that an image rarely gets the same one twice
        angles = np.sort(draw.uniform(0, 2 * np.pi, draw.integers(8, 47)))
        radius = draw.uniform(8, 110, 2)
        points = (draw.uniform(radius, (640, 480) - radius) + radius * np.c_[np.cos(angles), np.sin(angles)]).round(2)
        low, sides = points.min(axis=0), np.ptp(points, axis=0).round(2)
        fields = {"segmentation": [points.ravel().tolist()], "area": float(sides.prod() * 0.7), "iscrowd": 0}
        shapes.append(json.dumps({**fields, "bbox": [*low.tolist(), *sides.tolist()]}, separators=(",", ":"))[:-1])
    about = {"license": 1, "height": 480, "width": 640, "date_captured": "2013-11-14 16:28:13"}
    entries = [
        {
            "id": number,
            "file_name": f"{number:012}.jpg",
            "coco_url": f"http://localhost/train2017/{number:012}.jpg",
            **about,
        }
        for number in range(images)
    ]
    categories = [{"id": number, "name": f"class {number}"} for number in range(1, 81)]
    with open(path, "w", encoding="ascii") as file:
        file.write(json.dumps({"info": {}, "images": entries, "categories": categories})[:-1] + ', "annotations": [')
        for number, image in enumerate(draw.integers(0, images, objects).tolist()):
            shape = shapes[number % len(shapes)]
            if with_nan and number == objects // 2:
                shape = shape.replace('"bbox":[', '"bbox":[NaN,').rpartition(",")[0] + "]"
            ids = f'"image_id":{image},"category_id":{1 + number % 80},"id":{number + 1}'
            file.write(f"{',' if number else ''}{shape},{ids}}}")
        file.write("]}")


def measure(code: str, path: str) -> tuple[float, float]:
    """Seconds, and peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {code}")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(rounds: int) -> None:
    peers = {name: code for name, code in PEERS.items() if importlib.util.find_spec(name)}
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "train.json")
        for variant in VARIANTS:
            # In a process of its own, since a child's peak memory counts its parent's.
            subprocess.run([sys.executable, __file__, "--generate", path, variant], check=True)
            programs = {"d2-guard check": CHECK, **(peers if variant == "full" else {})}
            runs = [{name: measure(code, path) for name, code in programs.items()} for _ in range(rounds)]
            print(f"{variant}: {Path(path).stat().st_size / 1e6:.0f} MB")
            for name in programs:
                seconds, memory = zip(*(run[name] for run in runs), strict=True)
                spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
                print(f"  {name:15} {statistics.median(seconds):5.1f} s ({spread}), {max(memory):.2f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--generate", nargs=2, metavar=("PATH", "VARIANT"), help="only write one of the files")
    args = parser.parse_args()
    generate(*args.generate) if args.generate else main(args.rounds)
