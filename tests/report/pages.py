"""Builds output folders with the product's own writers, and reads pages back."""

import base64
import io
import math
import re
from html.parser import HTMLParser
from pathlib import Path

from PIL import Image

from d2_ddp_guard.cli.main import main
from d2_ddp_guard.core import log
from d2_ddp_guard.core.finding import Finding
from d2_ddp_guard.stored.data import DataRecord, starting_now, write_data
from d2_ddp_guard.stored.incidents import Incident, Sample, StoredStep, new_incident, write_manifest
from d2_ddp_guard.stored.runs import Counts, Run, Step, write_run
from testing.records import every

MARKUP = '"><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7*191 }}'
STOP = Finding("loss-not-finite", "error", "loss_box_reg is nan", fix="mend the mapper", rank=1, iteration=40)
AS_XYXY = every(bbox=lambda each: [*each["bbox"][:2], sum(each["bbox"][::2]), sum(each["bbox"][1::2])])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.elements, self.sections, self._section = Path(path).read_text("utf-8"), [], {}, "head"
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag in ("section", "h1", "nav"):
            self._section = dict(attributes).get("id", tag)
        if tag in ("td", "dd", "div"):
            self.handle_data(" ")

    def handle_data(self, data):
        self.sections[self._section] = self.sections.get(self._section, "") + data

    def __getitem__(self, section):
        return " ".join(self.sections[section].split())

    def all(self, tag, kind=None):
        return [each for name, each in self.elements if name == tag and kind in (None, *each.get("class", "").split())]

    @property
    def pictures(self):
        return [Image.open(io.BytesIO(base64.b64decode(each["href"].split(",")[1]))) for each in self.all("image")]

    def boxes(self, kind, size):
        """XYXY in the pixels of the first figure's image, which is `size`."""
        frame = {key: float(value) for key, value in self.all("rect", "frame")[0].items() if key != "class"}
        boxes = []
        for polygon in self.all("polygon", kind):
            numbers = list(map(float, re.split("[ ,]", polygon["points"])))
            xs = [(x - frame["x"]) * size[0] / frame["width"] for x in numbers[::2]]
            ys = [(y - frame["y"]) * size[1] / frame["height"] for y in numbers[1::2]]
            boxes.append([round(each) for each in (min(xs), min(ys), max(xs), max(ys))])
        return boxes

    def is_inert(self):
        """No element or attribute that runs or fetches anything."""
        links = [value for _, each in self.elements for key, value in each.items() if key in ("href", "src")]
        return (
            not any(self.all(tag) for tag in ("script", "img", "link", "iframe", "object"))
            and not any(key.startswith("on") or key == "style" for _, each in self.elements for key in each)
            and all(link.startswith(("#", "data:image/jpeg;base64,")) for link in links)
        )


def report(output_dir, *flags):
    assert main(["report", str(output_dir), *map(str, flags)]) == 0
    return Page(output_dir / "guard" / "report.html")


def checked(folder, *words):
    assert main(["check", *map(str, words[:1]), "--report", str(folder / "page.html"), *map(str, words[1:])]) in (0, 1)
    return Page(folder / "page.html")


def steps(count=41, *, failing=True, scale=1.0):
    history = [
        Step(at, {"loss_cls": scale * 2 / (1 + at / 9), "loss_box_reg": 0.5 + math.sin(at) / 9}, 3 * scale, 0.01)
        for at in range(count)
    ]
    if failing:
        history[-1].losses["loss_box_reg"] = history[-1].gradient_norm = math.nan
    return history


def begin(output_dir, ranks=2):
    write_data(output_dir, DataRecord(starting_now(output_dir, ranks)))


def end(output_dir, findings=(), *, ranks=2, recorded=None, **fields):
    """Every rank logs `findings`, and those in `recorded` leave a run record."""
    stopped = any(finding.severity == "error" for finding in findings)
    for rank in range(ranks):
        for finding in findings:
            log.append(log.log_path(output_dir, rank), finding)
        if recorded is None or rank in recorded:
            run = {"host": f"node{rank // 8}", "device": "cpu", "iteration": 40, "steps": 41, "counts": Counts()}
            run |= {"history": steps(failing=stopped and rank == 1, scale=1 + rank % 7 / 5), **fields}
            write_run(output_dir, Run(rank, ranks, ended="stopped" if stopped else "finished", **run))


def incident(output_dir, samples=None, *, name="incident-20260101-120000-rank1", finding=STOP, **fields):
    if samples is None:
        boxes = [[10, 10, 50, 60], [80, 40, 80, 90], [math.nan, 0, 1, 1]]
        samples = [
            Sample("calm.png", 1, "0.jpg", (160, 120), boxes[:1], ["disc"]),
            Sample("culprit.png", 2, "0.jpg", (160, 120), boxes, ["disc", "square", "lost"], [1, 2], True),
        ]
    about = {"versions": {"torch": "2.1.2"}, "history": steps(), "step": StoredStep("d2", "RCNN", []), **fields}
    with new_incident(output_dir / "guard" / name) as folder:
        Image.new("RGB", (80, 60), (250, 220, 0)).save(folder / "0.jpg")
        created = "2026-01-01T12:00:00+00:00"
        write_manifest(folder, Incident(created, 1, 2, 40, [finding.to_json()], samples=samples, **about))
    return output_dir / "guard" / name
