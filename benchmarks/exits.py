"""Whether healthy ranks ever end badly on a busy machine, as when a thread of gloo's outlives the interpreter."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import Popen

from d2_ddp_guard.dist.link_test import test_links
from testing.jobs import Zygote
from testing.scripts import Loop

RANKS = 3


def doctor(rank: int) -> None:
    test_links()


def training(rank: int) -> None:
    training.loop = Loop()  # type: ignore[attr-defined]  # alive until the process exits, as a script's is
    training.loop.train(2)  # type: ignore[attr-defined]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exits", description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--load", type=int, default=2, help="processes that do nothing but spin")
    args, statuses = parser.parse_args(), Counter[tuple[str, object]]()
    from benchmarks import exits  # under the name by which the ranks find it

    with ExitStack() as undo:
        for _ in range(args.load):
            undo.callback(Popen([sys.executable, "-c", "while True: pass"]).kill)
        zygote = undo.enter_context(closing(Zygote("benchmarks.exits")))
        for work in (exits.doctor, exits.training):
            for _ in range(args.runs):
                with tempfile.TemporaryDirectory() as folder:
                    job = zygote.run(Path(folder), work, size=RANKS, leave_together=False)
                    statuses.update((work.__name__, code) for code in job.codes)
    for (name, code), count in statuses.items():
        print(f"{name}: {count} ranks exited with status {code}")
    return int(any(code != 0 for _, code in statuses))


if __name__ == "__main__":
    sys.exit(main())
