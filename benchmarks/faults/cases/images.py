"""Image files and label images."""

from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.faults.case import Case
from benchmarks.faults.cases import edits as e
from benchmarks.faults.cases.edits import first, label_images

_FILE = r"\d\.(png|PNG)"
_ORIENTATION, _QUARTER_TURN = 0x0112, 6


def _image(data: Path, split: str = "train") -> Path:
    return data / split / "images" / "1.png"


def _truncate(data: Path) -> None:
    _image(data).write_bytes(_image(data).read_bytes()[:300])


def _turn_by_exif(data: Path) -> None:
    exif = Image.Exif()
    exif[_ORIENTATION] = _QUARTER_TURN
    Image.open(_image(data)).convert("RGB").save(_image(data), exif=exif)


def _halve(data: Path) -> None:
    Image.open(_image(data)).reduce(2).save(_image(data))


def _with_palette(labels: np.ndarray) -> Image.Image:
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    return image


CASES = [
    Case("image-missing", "image-missing", _FILE, files=lambda data: _image(data).unlink()),
    Case("image-name-in-another-case", "image-missing", _FILE, train=first("images", file_name="1.PNG")),
    Case(
        "image-deleted-mid-run",
        "image-missing",
        _FILE,
        each_step=e.mid_run(lambda _: _image(Path("data")).unlink()),
        config=e.WORKERS,
    ),
    Case("test-image-missing", "image-missing", _FILE, files=lambda data: _image(data, "test").unlink()),
    Case("image-truncated", "image-unreadable", _FILE, files=_truncate),
    Case("image-is-a-web-page", "image-unreadable", _FILE, files=lambda data: _image(data).write_text("<html>404")),
    Case("image-turned-by-exif", "image-size-mismatch", _FILE, files=_turn_by_exif),
    Case("image-resized", "image-size-mismatch", _FILE, files=_halve),
    Case(
        "labels-past-the-class-count",
        "semantic-label-invalid",
        "NUM_CLASSES|labels",
        **label_images(lambda labels: Image.fromarray(labels * 2)),
    ),
    Case("labels-with-a-palette", "semantic-label-invalid", "palette|labels", **label_images(_with_palette)),
    Case(
        "labels-of-another-size",
        "mask-size-mismatch",
        "labels|sem_seg",
        **label_images(lambda labels: Image.fromarray(labels[::2, ::2])),
    ),
]
