"""How a job on GPUs ended."""

from d2_ddp_guard.core.terminal import render


def the_cause(job, *, dead=()):
    """The one error with which every living rank stopped. CUDA and NCCL may write after it as the process ends."""
    living = [rank for rank in range(len(job.codes)) if rank not in dead]
    for rank in living:
        assert job.codes[rank] == 1 and len(job.errors(rank)) == 1, job.outputs
        assert render(job.errors(rank)) in job.output(rank), job.outputs
    assert len({(each.rule, each.rank, each.message) for rank in living for each in job.errors(rank)}) == 1, job.outputs
    return job.errors(living[0])[0]


def assert_quiet(job):
    assert job.results and not any(job.rules(rank) for rank in range(len(job.codes))), job.outputs


def words_of(finding):
    return "\n".join([finding.message, *finding.evidence, finding.fix])
