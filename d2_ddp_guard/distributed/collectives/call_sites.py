"""Which line of the script is behind a collective, and what the script calls that collective."""

import sysconfig
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import FrameType

from d2_ddp_guard.core import near
from d2_ddp_guard.distributed.rules.collectives import JOIN, SYNC_BATCH_NORM

# Part of a file name, and the name of a collective that is begun under it. A dot is followed by the function's.
_HELPERS = {
    "/torch/distributed/distributed_c10d.py": "dist.",
    "/torch/distributed/nn/functional.py": "dist.nn.",
    "/torch/distributed/algorithms/join.py": JOIN,
    "/torch/nn/modules/_functions.py": SYNC_BATCH_NORM,
    "/detectron2/layers/batch_norm.py": SYNC_BATCH_NORM,
    "/detectron2/utils/comm.py": "comm.",
    "/fvcore/nn/distributed.py": "fvcore's differentiable collective",
    "/mmengine/dist/": "mmengine.dist.",
}
_PLUMBING = (*_HELPERS, "/torch/", f"{Path(__file__).parents[2]}/")
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")
_kinds: dict[str, tuple[str | None, bool]] = {}
scripts: set[str] = set()
"""Of the files met so far, those at which `name_and_site` stops."""


def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not is_installed(file)


def name_and_site(frame: FrameType | None) -> tuple[str, str]:
    """Of the outermost helper, and of its caller. For a caller in a library, the script's own line is added."""
    name = site = ""
    while frame is not None:
        code = frame.f_code
        helper, is_library = _kinds.get(code.co_filename) or _kind_of(code.co_filename)
        if helper is None:
            if not is_library:
                place = _place(code.co_name, code.co_filename, frame.f_lineno)
                return name, f"{site}, under {place}" if site else place
            site = site or _place(code.co_name, code.co_filename, frame.f_lineno)
        elif helper and not site:
            name = helper + code.co_name if helper[-1] == "." else helper
        frame = frame.f_back
    return name, site


def _kind_of(file: str) -> tuple[str | None, bool]:
    """The helper's name, empty for other plumbing and None for a caller; and whether it is a library's."""
    is_plumbing = is_standard(file) or any(part in file for part in _PLUMBING)
    helper = next((name for part, name in _HELPERS.items() if part in file), "") if is_plumbing else None
    if not (is_plumbing or is_installed(file)):
        scripts.add(file)
    return _kinds.setdefault(file, (helper, file not in scripts))


@lru_cache(maxsize=4096)
def _place(function: str, file: str, line: int) -> str:
    with suppress(OSError):  # the working directory may have been deleted
        file = file.rpartition("-packages/")[2] if is_installed(file) else near(file)
    return f"{function} ({file}:{line})"
