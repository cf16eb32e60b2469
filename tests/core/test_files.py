"""A file that is replaced stays as private as it was."""

import os
import stat

import pytest

from d2_ddp_guard.cli.main import main
from d2_ddp_guard.core import write_atomically


@pytest.fixture(autouse=True)
def _usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400, 0o664], ids=oct)
def test_the_mode_is_kept_and_is_at_no_time_wider(tmp_path, monkeypatch, mode):
    path, at_creation, stock_open = tmp_path / "file", [], os.open
    write_atomically(path, b"old")
    assert mode_of(path) == 0o644
    path.chmod(mode)
    os.utime(path, (0, 0))

    def open_and_look(*arguments):
        at_creation.append(mode_of(descriptor := stock_open(*arguments)))
        return descriptor

    monkeypatch.setattr(os, "open", open_and_look)
    write_atomically(path, b"new")
    assert (path.read_bytes(), mode_of(path)) == (b"new", mode) and path.stat().st_mtime > 0
    assert [each & ~mode for each in at_creation] == [0]


def test_fix_force_keeps_a_private_copy_private(shapes, tmp_path):
    (output := tmp_path / "out.json").touch(0o600)
    assert main(["fix", str(shapes), "-o", str(output), "--force"]) == 0
    assert mode_of(output) == 0o600 and output.stat().st_size
