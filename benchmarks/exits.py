"""Whether healthy ranks ever end badly on a busy machine, as when a thread of gloo's outlives the interpreter."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from subprocess import Popen

from d2_ddp_guard.distributed.launch import run_on_ranks
from d2_ddp_guard.distributed.link_test import TIMEOUT, test_links
from testing.jobs import Zygote
from testing.scripts import Loop

RANKS = 3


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
        for _ in range(args.runs):
            with tempfile.TemporaryDirectory() as folder:
                job = zygote.run(Path(folder), exits.training, size=RANKS, leave_together=False)
                statuses["training", tuple(job.codes)] += 1
            try:
                run_on_ranks(test_links, RANKS, timeout=TIMEOUT)
                statuses["doctor's self-test", (0,) * RANKS] += 1
            except Exception as error:
                statuses["doctor's self-test", repr(error)] += 1
    for (name, code), count in statuses.items():
        print(f"{name}: {count} runs ended with {code}")
    return int(any(code != (0,) * RANKS for _, code in statuses))


if __name__ == "__main__":
    sys.exit(main())
