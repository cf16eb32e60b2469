"""python -m testing.injection [--faults N] [--seed S] [--way WAY] [--ranks N]"""

import argparse
import queue
import runpy
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from testing.injection.trainings import WAYS
from testing.injection.trials import NOT_REACHED, SURVIVED, Trials
from testing.jobs import ROOT, Zygote

_AT_ONCE = 5
_LEAST_SHARE = 0.95


def try_fault(zygotes, trials, fault):
    zygote = zygotes.get()
    try:
        outcome, job = trials.outcome(zygote, fault)
    finally:
        zygotes.put(zygote)
    if outcome in (SURVIVED, NOT_REACHED):
        shutil.rmtree(job.folder)
    else:
        print(f"  {outcome}: {fault}; see {job.folder}", flush=True)
    return outcome


def main():
    parser = argparse.ArgumentParser(description="Make the guard's functions raise during a healthy training.")
    parser.add_argument("--faults", type=int, default=150, help="for each way and number of ranks; 0 takes all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--way", choices=WAYS, action="append")
    parser.add_argument("--ranks", type=int, action="append")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="injection-"))
    shapes = runpy.run_path(str(ROOT / "datasets" / "shapes.py"))["generate"](folder / "shapes", images=12)
    everyone, zygotes, shares = [Zygote("testing.thrift") for _ in range(_AT_ONCE)], queue.Queue(), []
    for zygote in everyone:
        zygotes.put(zygote)
    for way in options.way or WAYS:
        for size in options.ranks or (1, 2):
            trials = Trials(everyone[0], folder, shapes, way, size)
            with ThreadPoolExecutor(_AT_ONCE) as pool:
                faults = trials.draw(options.seed, options.faults)
                outcomes = Counter(pool.map(partial(try_fault, zygotes, trials), faults))
            reached = outcomes.total() - outcomes[NOT_REACHED]
            shares.append(outcomes[SURVIVED] / reached)
            survived = f"{outcomes[SURVIVED]} of {reached} survived ({shares[-1]:.1%})"
            print(f"{way}, {size} rank(s), {len(trials.calls)} functions: {survived}", flush=True)
    for zygote in everyone:
        zygote.close()
    return int(min(shares) < _LEAST_SHARE)


sys.exit(main())
