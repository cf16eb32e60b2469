"""The lint that keeps patches inside runtime/."""

import runpy

import pytest

from testing.jobs import ROOT

faults_in = runpy.run_path(str(ROOT / "tools" / "check_patching.py"))["faults_in"]
IMPORTS = "import os, sys, torch\nfrom torch.nn import Module\nfrom d2_ddp_guard.distributed import exits\n"


@pytest.mark.parametrize(
    "line",
    [
        "torch.autograd.backward = ours",
        "Module.forward, other = ours, None",
        "del torch.save",
        "type(model).forward = ours",
        "model.__class__ = Ours",
        "setattr(owner, name, ours)",
        "replaced(torch.distributed, get_rank=ours)",
        "os.environ['A'] = 'b'",
        "os.environ.update(variables)",
        "sys.meta_path.insert(0, ours)",
        "register_optimizer_step_pre_hook(ours)",
    ],
)
def test_a_patch_is_refused_outside_runtime(line):
    assert [number for number, _ in faults_in(IMPORTS + line)] == [4]
    assert faults_in(IMPORTS + line, may_patch=True) == []


@pytest.mark.parametrize(
    "line",
    [
        "self.forward = torch.save",
        "exits.tell_launcher = ours",
        "setattr(self._reducer, name, None)",
        "replaced(trainer, _hooks=[])",
        "os.environ.get('A')",
        "module.register_forward_hook(ours)",
    ],
)
def test_a_change_to_one_object_is_allowed(line):
    assert faults_in(IMPORTS + line) == []


@pytest.mark.parametrize(
    "line", ["from unittest.mock import patch", "from unittest import mock", "import unittest.mock"]
)
def test_mock_is_refused_everywhere(line):
    assert faults_in(line, may_patch=True)
