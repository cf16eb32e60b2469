"""Runs a function on real ranks, as independent processes over gloo on loopback, with a deadline."""

import json
import os
import pickle
import re
import socket
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from d2_ddp_guard.core import log
from d2_ddp_guard.core.terminal import render

ROOT = Path(__file__).resolve().parents[1]
HAS_DETECTRON2 = find_spec("detectron2") is not None
GUARD_BROKE = "the guard itself failed"
_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
ENVIRONMENT = {**os.environ, "PYTHONPATH": _PATH, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
if sys.platform == "darwin":
    ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def logged(output_dir, rank=0):
    path = log.log_path(output_dir, rank)
    return log.read(path) if path.exists() else []


def headlines(text):
    found = re.findall(r"^(error|warning|note)\[([a-z0-9-]+)\]", text, re.MULTILINE)
    return [rule for severity, rule in found if not is_note_on_overlap(rule, severity)]


def is_note_on_overlap(rule, severity):
    """Most tests score the one dataset that they train on, and all of those get this note."""
    return (rule, severity) == ("splits-overlap", "note")


def _is_about_speed(finding):
    is_late = finding.rule == "not-checked" and re.search("too slow to try|copy did not finish", finding.message)
    return is_late or finding.rule in ("ranks-unbalanced", "waiting-for-data")


@dataclass
class Job:
    folder: Path
    codes: list
    """None for a rank that was still running at the deadline."""

    def output(self, rank=0):
        path = self.folder / f"output{rank}.txt"
        return path.read_text() if path.exists() else ""

    @property
    def outputs(self):
        return "\n".join(
            f"--- rank {rank}, exit {code}\n{self.output(rank)[-3000:]}" for rank, code in enumerate(self.codes)
        )

    def findings(self, rank=0):
        return logged(self.folder / "out", rank)

    def rules(self, rank=0):
        """Without the notes about speed, which depend on how busy the machine is, and that on the test set."""
        found = [each for each in self.findings(rank) if not is_note_on_overlap(each.rule, each.severity)]
        return [finding.rule for finding in found if not _is_about_speed(finding)]

    def errors(self, rank=0):
        return [finding for finding in self.findings(rank) if finding.severity == "error"]

    def finding(self, rule, rank=0):
        found = [finding for finding in self.findings(rank) if finding.rule == rule]
        assert found, self.outputs
        return found[0]

    @property
    def results(self):
        assert self.codes == [0] * len(self.codes), self.outputs
        return [pickle.loads((self.folder / f"result{rank}.pickle").read_bytes()) for rank in range(len(self.codes))]

    def stopped_by(self, rule, *, dead=()):
        """Every living rank exited non-zero, and has one and the same cause last in its log and its output."""
        causes = []
        for rank, code in enumerate(self.codes):
            if rank not in dead:
                assert code == 1, self.outputs
                errors = self.errors(rank)
                assert errors and errors[0].rule == rule, self.outputs
                assert self.output(rank).rstrip().endswith(render(errors)), self.outputs
                causes.append([(error.message, error.rank) for error in errors])
                cause = errors[0]
        assert all(each == causes[0] for each in causes)
        return cause

    def crashed_with(self, text):
        return any(self.codes) and any(text in self.output(rank) for rank in range(len(self.codes)))


class Zygote:
    def __init__(self, *modules, environment=ENVIRONMENT):
        """`modules` are imported once too, and not by each rank."""
        command = [sys.executable, "-m", "testing.zygote", *modules]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment
        )

    def run(
        self,
        folder,
        function,
        *arguments,
        size=2,
        deadline=90,
        one_terminal=False,
        frozen=(),
        leave_together=True,
        joined=True,
        shuts_down=True,
        may_break=False,
        **keywords,
    ):
        """Calls `function(rank, ...)` in `folder`. Ranks in `frozen` are not waited for.

        Unless `joined`, ranks get no process group, but the variables from which `env://` makes one.
        Unless `shuts_down`, they exit after the last exit handler, and no destructor runs.
        Unless `may_break`, a failure of the guard itself fails the test, although training goes on after it.
        """
        (folder / "out").mkdir()
        (folder / "arguments.pickle").write_bytes(pickle.dumps((arguments, keywords)))
        job = {"module": function.__module__, "function": function.__name__, "folder": str(folder), "port": free_port()}
        job |= {"size": size, "deadline": deadline, "one_terminal": one_terminal, "frozen": list(frozen)}
        job |= {"leave_together": leave_together, "joined": joined, "shuts_down": shuts_down}
        print(json.dumps(job), file=self._process.stdin, flush=True)
        ended = Job(folder, json.loads(self._process.stdout.readline()))
        assert may_break or not any(GUARD_BROKE in ended.output(rank) for rank in range(size)), ended.outputs
        return ended

    def close(self):
        """It would see no end of its input while a loader worker that a test has forked holds the pipe."""
        with self._process:
            self._process.kill()
