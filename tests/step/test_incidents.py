"""A diagnosis or an incident that goes wrong never hides the cause, and what is stored can be read back."""

import json
import os
import resource
import shutil
import signal
import time
from collections import namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import all_reduce

from d2_ddp_guard import Guard, GuardError
from d2_ddp_guard.cli.main import main
from d2_ddp_guard.diagnosis.incident.packing import Packer, Unpacker
from d2_ddp_guard.stored.incidents import incidents_in, read_incident
from d2_ddp_guard.stored.runs import read_run
from testing import numerics
from tests.engine.test_updates import (
    in_a_new_folder,  # noqa: F401
    stop_of,
)

BUILD = ["--build", f"{numerics.__file__}:build"]
STORED = Path(__file__).parent / "schema1"


def misbehave(how, guard, model):
    """Only when the step is run again."""
    guard._session._order.diagnoser.seconds = 0.5 if how in ("hangs", "is slow") else 15

    def in_forward():
        if guard._session._job.progress.phase.name != "FORWARD":
            {
                "hangs": lambda: time.sleep(60),
                "is slow": lambda: time.sleep(0.6),
                "raises": lambda: 1 / 0,
                "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "communicates": lambda: (all_reduce(torch.ones(1)), dist.barrier()),
            }[how]()

    getattr(model, "module", model).in_forward = in_forward


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("is slow", "ran out of time"),
        ("raises", "ZeroDivisionError"),
        ("communicates", "1 of the 4 images fails"),
        ("hangs", "the other terms"),
        ("is killed", "the other terms"),
    ],
)
def test_the_cause_outlives_its_diagnosis(ranks, how, words):
    job = ranks(numerics.train, "loss", prepare=partial(misbehave, how), deadline=30)
    finding = job.stopped_by("loss-not-finite", dead=[1] if how == "is killed" else [])
    assert (finding.rank, finding.iteration) == (1, 2) and any(words in line for line in finding.evidence)
    assert job.rules(0) == job.rules(1) == ["loss-not-finite"]


def test_a_diagnosis_leaves_the_model_and_the_random_state_as_they_were():
    net, (inputs, offsets) = numerics.build(), next(numerics.batches(0, 1, "loss", (0,)))
    net.in_forward = lambda: torch.rand(1)
    before, parameters = {name: each.clone() for name, each in net.state_dict().items()}, list(net.parameters())
    with pytest.raises(GuardError), Guard(net) as guard:
        for _ in guard.steps([None]):
            losses = net(inputs, offsets)
            state = torch.get_rng_state()
            guard.after_backward(losses)
    assert all(torch.equal(before[name], each) for name, each in net.state_dict().items())
    assert all(mine is theirs and mine.grad is None for mine, theirs in zip(parameters, net.parameters(), strict=True))
    assert torch.equal(state, torch.get_rng_state())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in net.modules())


class Attends(torch.nn.Module):
    """Its first infinity is a mask, which is meant."""

    def __init__(self):
        super().__init__()
        self.scores, self.softmax, self.root = torch.nn.Linear(2, 2), torch.nn.Softmax(1), numerics.Root()

    def forward(self, images, targets):
        weights = self.softmax(self.scores(torch.ones(1, 2)) + torch.tensor([1.0, 0.0]).log())
        return {"loss": sum(self.root(weights.sum(), each["boxes"][:, 3] - 7).sum() for each in targets)}


def test_annotations_are_found_by_halving_and_a_mask_of_infinities_is_not_blamed():
    net, boxes = Attends(), torch.tensor([0.0, 0, 9, 9]).repeat(2, 21, 1)
    boxes[1, [5, 18], 3] = 6
    targets = [{"boxes": each, "labels": torch.ones(21).long(), "image_id": at} for at, each in enumerate(boxes)]
    with pytest.raises(GuardError) as stop, Guard(net, num_classes=2, output_dir="out") as guard:
        for images in guard.steps([list(torch.rand(2, 3, 10, 10))]):
            net(images, targets)["loss"].backward()
    (finding,) = stop.value.findings
    assert [(each["image_id"], each["object"]) for each in finding.examples] == [(1, 5), (1, 18)]
    assert "the first value that is not finite arises in the forward pass of root (Root)" in finding.evidence
    assert [each.faulty for each in read_incident(incidents_in("out")[0]).samples] == [[5, 18], []]


def limit_file_size(size, *_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_disk_that_fills_up_leaves_no_half_file(ranks):
    job = ranks(numerics.train, "loss", prepare=partial(limit_file_size, 6000))
    finding = job.stopped_by("loss-not-finite")
    assert "left out of the incident: the batch" in finding.evidence[-1] and not finding.replay
    assert [path.name for path in (job.folder / "out" / "guard").glob("*incident*/*")] == ["incident.json"]


def test_a_folder_that_cannot_be_written_does_not_hide_the_cause():
    Path("file").touch()
    finding = stop_of("loss", output_dir="file/out")
    assert finding.rule == "loss-not-finite" and "no incident could be written" in finding.evidence[-1]


def test_incidents_are_bounded_in_number_and_size(monkeypatch, capsys):
    Path("out/guard/incident-of-my-own").mkdir(parents=True)
    monkeypatch.setattr("d2_ddp_guard.diagnosis.incident.writing.MOST_WEIGHT_BYTES", 10)
    findings = [stop_of("loss", (step,)) for step in range(5)]
    assert [read_incident(each).iteration for each in incidents_in("out")] == [2, 3, 4]
    assert Path("out/guard/incident-of-my-own").exists() and "the weights" in findings[-1].evidence[-1]
    assert sorted(path.name for path in incidents_in("out")[-1].iterdir()) == ["batch.safetensors", "incident.json"]
    assert main(["replay", "out", *BUILD]) == 1 and "holds no weights" in capsys.readouterr().out


def fails_once(_, model):
    calls = iter(range(99))
    model.in_forward = lambda: 1 / (next(calls) - 3)


def test_an_exception_in_the_model_leaves_an_incident(capsys):
    with pytest.raises(ZeroDivisionError):
        numerics.train(0, None, prepare=fails_once)
    assert read_incident(incidents_in("out")[0]).causes()[0].rule == "rank-failed"
    assert main(["replay", "out", *BUILD]) == 0 and "The step passes" in capsys.readouterr().out


def test_a_step_that_cannot_run_here_is_not_said_to_fail(capsys):
    Path("needs_gpu.py").write_text(
        "from testing import numerics\n"
        "def build():\n    net = numerics.build()\n    net.in_forward = lambda: net.missing_kernel\n    return net\n"
    )
    assert main(["replay", str(STORED), "--build", "needs_gpu.py:build"]) == 2
    assert "Cannot tell" in capsys.readouterr().out


def divide_in_place(_, model):
    model.first.register_forward_pre_hook(lambda _, inputs: inputs[0].div_(0))


def test_a_batch_that_the_model_spoils_in_place_is_not_blamed():
    finding = stop_of(None, prepare=divide_in_place)
    assert any("edits its input in place" in line for line in finding.evidence) and "transform" not in finding.fix


def test_a_named_tuple_and_a_dict_with_attributes_keep_their_names():
    batch = namedtuple("Pair", "images about")(torch.ones(1), type("D", (dict,), {"__getattr__": dict.get})(size=3))
    packer = Packer()
    back = Unpacker(packer.tensors).unpack(packer.pack(batch))
    assert back.about.size == 3 and back.images == 1


def test_what_schema_1_stored_opens_and_replays(capsys):
    (folder,) = incidents_in(STORED)
    incident, run = read_incident(folder), read_run(STORED / "guard" / "run.rank0.json")
    assert (incident.iteration, run.ended, run.steps) == (2, "stopped", 3) and np.isnan(run.history[2].gradient_norm)
    assert main(["replay", str(folder), *BUILD]) == 1
    assert "backward pass of root (Root)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("incident.json", lambda data: data[:100], "incident.json"),
        ("incident.json", lambda data: data.replace(b'"schema": 1', b'"schema": 9', 1), "schema is 9"),
        ("incident.json", lambda data: data.replace(b'"tensor": "0"', b'"tensor": "x"'), "cannot read the batch"),
        ("incident.json", lambda data: data.replace(b'"rank": 0', b'"rank": []', 1), "rank"),
        ("batch.safetensors", lambda data: data[:50], "batch.safetensors"),
        ("weights.safetensors", lambda data: b"\x80\x04pickle", "weights.safetensors"),
    ],
)
def test_a_damaged_incident_gets_one_clear_line(capsys, name, damage, words):
    folder = Path(shutil.copytree(incidents_in(STORED)[0], "copy"))
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    assert main(["replay", "copy", *BUILD]) == 2 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "said"), [(["."], "not an incident"), ([STORED], "--build"), ([STORED, "--build", "nowhere"], "FUNCTION")]
)
def test_wrong_use(capsys, words, said):
    assert main(["replay", *map(str, words)]) == 2 and said in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", [["subprocess", "Popen"], ["tempfile", "TemporaryDirectory"], [__name__, "Path"], ["antigravity", "x"]]
)
def test_an_incident_cannot_make_an_object_that_is_not_data(name):
    assert type(Unpacker({}).unpack({"object": name, "fields": {"dict": []}})) is SimpleNamespace


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = st.lists(st.integers(0, 9)).map(partial(np.array, dtype=">u2")) | st.lists(st.floats()).map(torch.tensor)


@given(
    st.recursive(
        LEAVES | ARRAYS,
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner),
        max_leaves=8,
    )
)
def test_any_batch_comes_back_from_strict_json(batch):
    packer = Packer()
    tree = json.loads(json.dumps(packer.pack(batch), allow_nan=False))
    assert repr(Unpacker(packer.tensors).unpack(tree)) == repr(batch)
