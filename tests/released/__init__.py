"""What release 0.1.0 (commit 3bf16fb) offered and wrote, checked through public paths only.

That release wrote everything in samples/, by `surface.py` and `scenarios.py`. Only host names and absolute paths were
replaced, and an incident's weights left out. Never write these files again: a later release adds files of its own.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = Path(__file__).with_name("samples")


def needs_mmdet(test):
    """Such a test imports MMDetection only in a subprocess: once it is loaded, a backward pass may hang."""
    return pytest.mark.compat(pytest.mark.skipif(not find_spec("mmdet"), reason="needs MMDetection")(test))


def python(*words, cwd=None, status=0):
    """Runs a new interpreter on this checkout."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == status, done.stdout + done.stderr
    return done
