"""Runs real command lines in a process group of their own, with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from testing.jobs import ENVIRONMENT, ROOT

TRAIN_NET = ROOT / "tools" / "train_net.py"
TINY = ROOT / "configs" / "mask_rcnn_tiny_cpu.yaml"


class Command:
    def __init__(self, folder, *words, environment=ENVIRONMENT):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        with open(folder / "terminal.txt", "w") as terminal:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, words)],
                stdout=terminal,
                stderr=terminal,
                cwd=folder,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def output(self):
        return (self.folder / "terminal.txt").read_text()

    def finish(self, deadline=180):
        """The exit code. Fails if the command, or any process that it started, outlives the deadline."""
        try:
            code = self.process.wait(deadline)
            assert wait_for(lambda: not self._survivors(), 15), f"left behind: {self._survivors()}"
            return code
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _survivors(self):
        table = subprocess.run(["ps", "-A", "-o", "pgid=,stat=,args="], capture_output=True, text=True).stdout
        rows = [row.split(None, 2) for row in table.splitlines()]
        return [row[2] for row in rows if int(row[0]) == self.process.pid and not row[1].startswith("Z")]


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def training(annotations, *overrides, flags=(), images=None):
    """The arguments of tools/train_net.py for one dataset."""
    words = ["--config-file", TINY, "--coco", "data", annotations, images or annotations.parent / "images", *flags]
    return [*words, "DATASETS.TRAIN", '("data",)', "DATASETS.TEST", '("data",)', "OUTPUT_DIR", "out", *overrides]
