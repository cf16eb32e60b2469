"""Config keys that are real but stand at the wrong level, and keys that a project has added."""

import importlib.util
import sys

import pytest
from detectron2.config import CfgNode

from d2_ddp_guard.integrations.d2.config import checks
from testing import detectors as d2
from tests.d2.helpers import assert_says, lazy_config

pytestmark = pytest.mark.usefixtures("empty_catalog")


def put(cfg, key, value):
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg[section]
    cfg[name] = value


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("MIN_SIZE_TRAIN", (72,), "set INPUT.MIN_SIZE_TRAIN in its place"),
        ("SOLVER.EVAL_PERIOD", 100, "TEST.EVAL_PERIOD"),
        ("MODEL.ROI_BOX_HEAD.NUM_CLASSES", 5, "MODEL.ROI_HEADS.NUM_CLASSES"),
        ("MODEL.NUM_CLASSES", 3, None),  # as the real key is
        ("NAME", "first try", None),
        ("MODEL.OWN_HEAD", CfgNode({"NUM_CLASSES": 5}), None),
    ],
    ids=str,
)
def test_a_real_key_at_the_wrong_level(key, value, said):
    put(cfg := d2.config(), key, value)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("size = lambda cfg: cfg.TEST.IMS_PER_BATCH", None),
        ("def size(cfg):\n  section = cfg.TEST\n  return section.get('IMS_PER_BATCH', 1)", None),
        ("def add_own_config(cfg):\n  cfg.TEST.IMS_PER_BATCH = 1", None),
        ("def setup(cfg):\n  cfg.TEST.IMS_PER_BATCH = 8 * cfg.SOLVER.IMS_PER_BATCH", "SOLVER.IMS_PER_BATCH"),
    ],
)
def test_a_key_that_loaded_code_reads_is_the_projects_own(tmp_path, monkeypatch, code, said):
    load_project(code, tmp_path, monkeypatch)
    put(cfg := d2.config(), "TEST.IMS_PER_BATCH", 8)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


def load_project(code, folder, monkeypatch):
    (folder / "project.py").write_text(code)
    project = importlib.util.module_from_spec(importlib.util.spec_from_file_location("project", folder / "project.py"))
    monkeypatch.setitem(sys.modules, "project", project)


@pytest.mark.parametrize(
    ("key", "code", "said"),
    [
        ("SOLVER.EPS", "epsilon = lambda config: config.SOLVER.EPS", None),
        ("SOLVER.EPS", "def setup(cfg):\n  cfg.SOLVER.EPS = (5,)", "did you mean SOLVER.STEPS"),
        ("train.seeds", "first = lambda cfg: cfg.train.seeds", None),
        ("train.seeds", "def first(cfg):\n  options = cfg.train\n  return options.seeds", None),
        ("train.seeds", "def setup(cfg, args):\n  cfg.train.seeds = args.seeds", "did you mean train.seed?"),
    ],
)
def test_a_key_that_loaded_code_reads_is_no_typo(tmp_path, monkeypatch, key, code, said):
    load_project(code, tmp_path, monkeypatch)
    put(cfg := d2.config() if key.isupper() else lazy_config("train.seed=1"), key, 3)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"train.lr": 0.1}, "optimizer.lr"),
        ({"max_iter": 5}, "train.max_iter"),
        ({"dataloader.total_batch_size": 8}, "dataloader.train.total_batch_size"),
        ({"train.lr": 0.1, "optimizer.lr": "${train.lr}"}, None),
        ({"train.max_iters": 5}, "did you mean train.max_iter?"),
        ({"train.max_iters": [5, 9], "train.max_iter": "${.max_iters[0]}"}, None),
        ({"train.clip_grad": 1.0}, None),
    ],
    ids=str,
)
def test_a_real_key_at_the_wrong_level_of_a_lazy_config(changes, said):
    cfg = lazy_config()
    for key, value in changes.items():
        put(cfg, key, value)
    assert_says(checks.check_config(cfg), "config-key-unknown", said)
