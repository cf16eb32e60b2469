"""Counts the calls by which the guard would wait for a GPU: those that bring a tensor's values to the host."""

from collections import Counter

from detectron2.utils import comm

from benchmarks.overhead import runs
from testing.reads import reads_in_steps
from testing.stepping import stepping


def main() -> None:
    for ranks in (1, 2):
        runs.on_ranks(ranks, _measure)


def _measure(data: str) -> None:
    trainer = runs.build(data, runs.TINY, guarded=True)
    with stepping(trainer) as step:
        counts = Counter(reads_in_steps(step, trainer.model, 60))
    told = ", ".join(f"{reads} in {steps} steps" for reads, steps in sorted(counts.items()))
    runs.say(f"device-to-host reads, {comm.get_world_size()} rank(s): {told}")
