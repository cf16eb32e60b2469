"""The package as people get it: built, and installed outside the checkout. `make test-install` runs these."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from testing.commands import TINY, training
from testing.jobs import ENVIRONMENT, ROOT, logged

pytestmark = [pytest.mark.slow, pytest.mark.install]
NO_CHECKOUT = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}


def run(*words, cwd, code=0):
    done = subprocess.run(words, cwd=cwd, env=NO_CHECKOUT, capture_output=True, text=True, timeout=600)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree."""
    folder = tmp_path_factory.mktemp("source") / "d2_ddp_guard"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "output", "build", "*.egg-info", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "The working tree"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", source.parent, source, cwd=source.parent)
    return next(source.parent.glob("*.whl"))


@pytest.fixture(params=["wheel", "git"])
def requirement(request, source, wheel):
    return wheel if request.param == "wheel" else f"git+{source.as_uri()}"


def install(requirement, folder, *options):
    run(sys.executable, "-m", "venv", "--without-pip", *options, "venv", cwd=folder)
    python = folder / "venv" / "bin" / "python"
    alone = ["--ignore-installed", "--no-deps"] if options else []
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *alone, requirement, cwd=folder)
    home = run(python, "-c", "import d2_ddp_guard; print(d2_ddp_guard.__file__)", cwd=folder)
    assert home.startswith(str(folder / "venv"))
    return python.with_name("d2-guard")


def test_the_wheel_holds_one_package_and_asks_for_no_torch_detectron2_or_opencv(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = archive.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"d2_ddp_guard"}
    templates = [f"d2_ddp_guard/report/templates/{name}" for name in os.listdir(ROOT / "d2_ddp_guard/report/templates")]
    assert templates and set(names) >= {
        "d2_ddp_guard/py.typed",
        "d2_ddp_guard/runtime/_site/sitecustomize.py",
        *templates,
    }
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert required and not any(word in line for line in required for word in ("torch", "detectron2", "opencv"))


def test_check_works_in_a_bare_environment(requirement, shapes, tmp_path):
    command = install(requirement, tmp_path)
    words = ["check", shapes, "--images", shapes.parent / "images", "--num-classes", "2", "--report", "page.html"]
    assert "error[num-classes-too-small]" in run(command, *words, cwd=tmp_path, code=1)
    assert "num-classes-too-small" in (tmp_path / "page.html").read_text()
    assert "needs" in run(command, "train", "--guard", cwd=tmp_path, code=1)
    assert "No module named 'torch'" in run(command.with_name("python"), "-c", "import torch", cwd=tmp_path, code=1)


def test_guarded_training_works_beside_detectron2(requirement, shapes, tmp_path):
    command = install(requirement, tmp_path, "--system-site-packages")
    words = training(shapes, "SOLVER.MAX_ITER", "2", flags=["--guard", "--num-gpus", "2"])
    words[words.index(TINY)] = shutil.copy(TINY, tmp_path)
    assert "d2-guard: finished 2 steps on 2 ranks" in run(command, "train", *words, cwd=tmp_path)
    assert not [each for each in logged(tmp_path / "out") if each.severity != "note"]
    unedited = run(
        command, "run", "--", command.with_name("python"), ROOT / "examples" / "unedited_loop.py", cwd=tmp_path
    )
    assert "d2-guard: guarding FasterRCNN on 1 rank" in unedited
