"""What can be counted. Times are in the benchmarks."""

from testing import detectors as d2
from testing.reads import reads_in_steps
from testing.stepping import stepping


def count_reads(rank, shapes):
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build(overrides={"SOLVER.MAX_ITER": 99})
    with stepping(trainer) as step:
        return reads_in_steps(step, trainer.model, 4)


def test_a_step_reads_from_the_device_once_even_when_it_compares_the_weights(ranks, shapes):
    assert ranks(count_reads, shapes).results == [[1, 1, 1, 1]] * 2
