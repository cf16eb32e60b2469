import subprocess
import sys

import pytest

from testing.jobs import ENVIRONMENT, ROOT, Zygote


class MMZygote(Zygote):
    """Imports MMDetection once too, which takes longer than any job here."""

    def __init__(self):
        command = [sys.executable, "-c", "import tests.mm.runners, testing.zygote"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=ENVIRONMENT
        )


@pytest.fixture(scope="session")
def zygote():
    zygote = MMZygote()
    yield zygote
    zygote.close()
