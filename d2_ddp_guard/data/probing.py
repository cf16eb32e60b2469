"""Opens image files, in parallel, as detectron2 would: with Pillow, and turned as their EXIF says."""

import os
import stat
import time
import unicodedata
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from d2_ddp_guard.data.progress import progress_bar
from d2_ddp_guard.runtime import cores
from d2_ddp_guard.runtime.threads import start_thread

T = TypeVar("T")

_THREADS, _MOST_LOOKED_INTO = 8, 200
_SECONDS_BETWEEN_LOOKS = 0.02
_SECONDS_OF_A_STALL = 0.25
_SECONDS_OF_WAITING, _SECONDS_OF_DECODING = 0.00005, 0.0003
_LATEST_TIMED = 64
_SHARE_FOR_A_SAMPLE, _FEWEST_IN_A_SAMPLE = 0.1, 1000
_BUFFER_BYTES = 8192  # stating it spares each file the system call that asks whether it is a terminal
_ORIENTATION, _QUARTER_TURNS = 274, (5, 6, 7, 8)
_MODE_NAMES = {"P": "a palette image", "L": "a grey image", "RGB": "an RGB image", "RGBA": "an RGB image"}
_TAIL_BYTES = 32
_TRAILERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND"}


@dataclass(frozen=True, kw_only=True)
class Probing:
    decode: bool = False
    """Decode every image. Otherwise only those that look cut off are."""
    seconds: float | None = None
    """Stop after this long, with an even sample covered."""
    progress: bool = False
    known: Mapping[str, "ImageProbe"] = field(default_factory=dict, compare=False)
    """Holds by path the images whose headers have been read already."""
    durations: list[float] = field(default_factory=list, compare=False)
    """Collects the seconds that each pass has taken, so that a later one can have what is left."""


class ImageProbe(NamedTuple):
    """Holds what opening one image file has shown."""

    missing: bool = False
    fault: str = ""
    """Why it cannot be read."""
    size: tuple[int, int] = (0, 0)
    """Width and height, after turning."""
    turned: bool = False
    # Of a label image only:
    misread: str = ""
    """Why detectron2 would not get the values that are stored."""
    values: tuple[int, ...] = ()
    is_lossy: bool = False


def is_local(path: Any) -> bool:
    return isinstance(path, (str, os.PathLike)) and "://" not in str(path)


def probe_all(
    paths: Mapping[int, Any], look: Callable[[str], T], probing: Probing, doing: str = "opening the images"
) -> dict[int, T]:
    """Calls `look` on each local file of `paths`, and returns the results under the same keys.

    The guard's own commands share many files out among worker processes. `doing` is the title of the progress bar.
    """
    local, start = [key for key, path in paths.items() if is_local(path)], time.monotonic()
    batches = cores.batches_of(local) if probing.seconds is None else [local]
    results: dict[int, T] = {}
    with progress_bar(doing, len(local), " images", is_wanted=probing.progress) as advance:
        if len(batches) < 2:
            results = _probe_on_threads(paths, local, look, probing.seconds, advance)
        else:
            for part in cores.in_order(lambda task: _probe_on_threads(paths, batches[task], look), len(batches)):
                results |= part
                advance(len(part))
    probing.durations.append(time.monotonic() - start)
    return dict(sorted(results.items()))


def _probe_on_threads(
    paths: Mapping[int, Any],
    keys: Sequence[int],
    look: Callable[[str], T],
    limit: float | None = None,
    advance: Callable[[int], Any] = lambda _: None,
) -> dict[int, T]:
    """Calls `look` on the files of these `keys`, for at most `limit` seconds.

    One thread begins, and more join it once the files prove slow to read or to decode. On headers that the system has
    cached, threads would only contend for the GIL.
    """
    # A time limit needs an even sample. It has its own generator, since the run's random state must not move.
    queue = iter(keys if limit is None else np.random.default_rng(0).permutation(keys).tolist())
    results: dict[int, T] = {}
    failures: list[Exception] = []
    were_slow = deque[bool](maxlen=_LATEST_TIMED)
    start, seconds = time.monotonic(), float("inf") if limit is None else limit

    def work() -> None:
        try:
            for key in queue:
                began = time.monotonic()
                if has_seen_enough(len(results), len(keys), (began - start) / seconds if seconds else 1):
                    return
                computed = time.thread_time()
                results[key] = look(os.fspath(paths[key]))
                were_slow.append(_is_slow(time.monotonic() - began, time.thread_time() - computed))
        except Exception as error:  # for the caller, or these images would pass for unopened ones
            failures.append(error)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # They are daemons, so that a disk which hangs cannot outlast the deadline.
        threads = [start_thread("images", work)] if keys else []
        done = 0
        moved_at = start
        for thread in threads:
            while thread.is_alive() and time.monotonic() < start + seconds + 1:
                thread.join(_SECONDS_BETWEEN_LOOKS)
                advance(new := len(results) - done)
                done += new
                moved_at = time.monotonic() if new else moved_at
                is_stalled = time.monotonic() - moved_at > _SECONDS_OF_A_STALL
                # A single slow file may only have waited for the processor.
                are_slow = 4 * were_slow.count(True) > len(were_slow)
                if len(threads) == 1 and thread.is_alive() and (is_stalled or are_slow):
                    threads += [start_thread("images", work) for _ in range(min(_THREADS, len(keys)) - 1)]
    if failures:
        raise failures[0]
    return results.copy()


def _is_slow(seconds: float, cpu_seconds: float) -> bool:
    """True if a file's time went to the disk or to a decoder. Both release the GIL, and parsing a header does not."""
    return seconds - cpu_seconds > _SECONDS_OF_WAITING or cpu_seconds > _SECONDS_OF_DECODING


def has_seen_enough(done: int, total: int, share_of_time: float) -> bool:
    """If the time cannot cover every file, a sample shows what is wrong with many just as well."""
    is_hopeless = share_of_time >= _SHARE_FOR_A_SAMPLE and done < share_of_time * total / 2
    return share_of_time >= 1 or (is_hopeless and done >= _FEWEST_IN_A_SAMPLE)


def probe_image(path: str, *, decode: bool = False) -> ImageProbe:
    def describe(image: Any, file: Any) -> ImageProbe:
        turned = _is_turned(image)
        if decode or not _ends_properly(image, file):
            image.load()
        return ImageProbe(size=image.size[::-1] if turned else image.size, turned=turned)

    return _opened(path, describe)


def probe_labels(path: str) -> ImageProbe:
    def describe(image: Any, _: Any) -> ImageProbe:
        stored, as_read = np.asarray(image), np.asarray(image.convert("L"))
        if stored.ndim == 3 and stored.shape[2] >= 3:
            same = bool((stored[..., :3] == as_read[..., None]).all())
        else:
            same = image.mode in ("L", "LA") or (image.mode != "1" and np.array_equal(stored, as_read))
        kind = _MODE_NAMES.get(image.mode, f"mode {image.mode}")
        size = image.size[::-1] if _is_turned(image) else image.size
        values = tuple(np.unique(as_read).tolist())
        return ImageProbe(size=size, misread="" if same else kind, values=values, is_lossy=image.format == "JPEG")

    return _opened(path, describe)


def probe_panoptic(path: str) -> ImageProbe:
    """Its `values` are the segment ids that its colours stand for."""

    def describe(image: Any, _: Any) -> ImageProbe:
        ids = np.asarray(image.convert("RGB").convert("RGBX")).view("<u4").ravel() & 0xFFFFFF
        values = np.unique(np.append(ids[1:][ids[1:] != ids[:-1]], ids[0]))  # far fewer runs than pixels
        kind = "" if image.mode in ("RGB", "RGBA") else _MODE_NAMES.get(image.mode, f"mode {image.mode}")
        return ImageProbe(size=image.size, misread=kind, values=tuple(values.tolist()), is_lossy=image.format == "JPEG")

    return _opened(path, describe)


def _opened(path: str, describe: Callable[[Any, Any], ImageProbe]) -> ImageProbe:
    from PIL import Image

    try:
        about = os.stat(path)
        if not stat.S_ISREG(about.st_mode):
            return ImageProbe(fault="it is not a regular file")
        if not about.st_size:
            return ImageProbe(fault="it is empty")
        with open(path, "rb", buffering=_BUFFER_BYTES) as file, Image.open(file) as image:
            return describe(image, file)
    except (FileNotFoundError, NotADirectoryError):
        return ImageProbe(missing=True)
    except Image.UnidentifiedImageError:
        return ImageProbe(fault="it is not an image in a format that Pillow can read")
    except Exception as error:  # decoders raise anything
        return ImageProbe(fault=getattr(error, "strerror", None) or str(error) or type(error).__name__)


def orientation_of(image: Any) -> int:
    """Returns the EXIF orientation of an open image, which is 1 for one that is stored upright."""
    if image.format == "PNG" and "exif" not in image.info:  # Pillow would decode it to look further
        return 1
    if image.format == "JPEG" and "exif" not in image.info and "xmp" not in image.info:
        return 1
    with suppress(Exception):  # detectron2 ignores EXIF that it cannot read
        return range(1, 9).index(image.getexif().get(_ORIENTATION, 1)) + 1
    return 1


def _is_turned(image: Any) -> bool:
    return orientation_of(image) in _QUARTER_TURNS


def _ends_properly(image: Any, file: Any) -> bool:
    position = file.tell()
    file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
    tail = file.read(_TAIL_BYTES)
    file.seek(position)
    return _TRAILERS.get(image.format, b"") in tail


class Lookalikes:
    """Why is a file not where its name says? Looks for the same image under a name that a person would take for it."""

    def __init__(self, folder: str | None) -> None:
        """`folder` is the image folder, if the names are relative to one."""
        self._folder, self._listing = folder, lru_cache(maxsize=64)(_listing)

    def behind(self, names: Sequence[Any], probes: Mapping[int, ImageProbe]) -> dict[int, tuple[str, str]]:
        """`find`, for the first of the files that are missing."""
        missing = [row for row, probe in probes.items() if probe.missing][:_MOST_LOOKED_INTO]
        return {row: found for row in missing if (found := self.find(str(names[row])))}

    def find(self, path: str) -> tuple[str, str] | None:
        """The reason, and the file that was meant."""
        forward = path.replace("\\", "/")
        if forward != path and os.path.isfile(forward):
            return "the name has backslashes", forward
        parent, name = os.path.split(forward)
        for entry in self._listing(parent).get(_stem(name), ()):
            if unicodedata.normalize("NFC", entry) == unicodedata.normalize("NFC", name):
                return "accents are encoded differently (NFC against NFD)", os.path.join(parent, entry)
            same = entry.casefold() == name.casefold()
            return f"the {'letter case' if same else 'extension'} differs", os.path.join(parent, entry)
        if self._folder is None:
            return None
        inside = os.path.relpath(forward, self._folder)
        absolute = not forward.startswith(self._folder) or ":" in inside.partition("/")[0]
        for folder in (self._folder, os.path.join(self._folder, "images")):
            if os.path.isfile(candidate := os.path.join(folder, name)):
                why = "the name is an absolute path of another machine" if absolute else "it is in another folder"
                return why, candidate
        return None


def _stem(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(name)[0]).casefold()


def _listing(folder: str) -> dict[str, list[str]]:
    entries: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        for name in sorted(os.listdir(folder or ".")):
            if not name.lower().endswith((".xml", ".json", ".txt")):
                entries.setdefault(_stem(name), []).append(name)
    return entries
