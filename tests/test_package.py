import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.jobs import ROOT


@pytest.mark.slow
def test_the_wheel_holds_one_package_and_asks_for_no_torch_detectron2_or_opencv(tmp_path):
    shutil.copytree(ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "output", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, tmp_path / "source"], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"d2_ddp_guard"}
    assert "d2_ddp_guard/py.typed" in names
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert required and not any(word in line for line in required for word in ("torch", "detectron2", "opencv"))
