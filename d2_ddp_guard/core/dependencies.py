"""One-line hints for the dependencies that pip is not asked to install."""

from collections.abc import Iterator
from contextlib import contextmanager

_HINTS = {
    "torch": "PyTorch: install the build for your machine (https://pytorch.org/get-started)",
    "detectron2": "detectron2: install it from conda-forge or from source, or run `make env`",
    "mmengine": "MMDetection 3: run this in the environment that you train in",
    "cv2": "OpenCV: pip install opencv-python-headless",
}


@contextmanager
def hint_if_missing(needed_by: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _HINTS:
            raise
        raise ModuleNotFoundError(f"{needed_by} needs {_HINTS[package]}", name=package) from None
