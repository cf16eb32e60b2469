"""Compiles the simulator's library, once for each version of its source and of torch. It does not import torch."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
_CACHE = HERE.parents[1] / "build" / "fakecuda"
# It implements interfaces of torch that change with each release.
_TORCH = "2.10."


def obstacle():
    """Why there can be no simulator here, or None."""
    about = runpy.run_path(str(_torch_folder() / "version.py"))
    if sys.platform != "linux":
        return "the simulator needs Linux"
    if about["cuda"] or about["hip"] or not about["__version__"].startswith(_TORCH):
        return f"the simulator needs a CPU build of torch {_TORCH}x, and this is {about['__version__']}"
    if not _compiler():
        return "the simulator needs a C++ compiler: install g++, or set CXX"
    if not any((folder / "include" / "torch" / "library.h").exists() for folder in _prefixes()):
        return "the simulator needs torch's C++ headers"
    return None


def environment(base):
    """`base`, such that every Python process started with it has the simulated GPUs."""
    path = os.pathsep.join(filter(None, [str(HERE / "site"), str(HERE.parents[1]), base.get("PYTHONPATH")]))
    return {**base, "PYTHONPATH": path, "FAKECUDA_LIBRARY": str(_library())}


def _library():
    sources = sorted((HERE / "native").iterdir())
    inputs = [each.read_bytes() for each in (*sources, Path(__file__), _torch_folder() / "version.py")]
    library = _CACHE / f"{hashlib.sha256(b''.join([*inputs, bytes(_torch_folder())])).hexdigest()[:16]}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers all get here at once
        if not library.exists():
            _compile(library.with_suffix(".part")).replace(library)
    return library


def _compile(target):
    # Unoptimised, since the time goes to torch's own kernels.
    command = [_compiler(), "-std=c++17", "-O0", "-shared", "-fPIC", HERE / "native" / "library.cpp", "-o", target]
    for folder in _prefixes():
        command += ["-isystem", folder / "include", f"-L{folder / 'lib'}", f"-Wl,-rpath,{folder / 'lib'}"]
    done = subprocess.run([*command, "-lc10", "-ltorch_cpu"], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the simulator does not compile:\n{done.stderr[:6000]}")
    return target


def _compiler():
    return shutil.which(os.environ.get("CXX", "g++"))


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def _prefixes():
    """A wheel keeps headers and libraries in the package, and conda in the environment."""
    return _torch_folder(), Path(sys.base_prefix)
