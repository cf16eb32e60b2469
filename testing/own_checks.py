"""A check as a user would write it, with public names alone."""

from d2_ddp_guard import Check, Rule

THIRD_STEP = Rule("third-step", "error", "The training has reached its third step.")
NAME = f"{__file__}:Impatient"


class Impatient(Check):
    def __init__(self, steps=2):
        self.steps, self.seen = steps, 0

    def probe(self, step):
        self.seen += 1
        if self.seen > self.steps:
            step.probes.add([next(step.model.parameters()).detach().abs().max()], self.judge)

    def judge(self, values):
        yield THIRD_STEP.finding(f"step {self.seen} has a largest weight above 0: {values[0] > 0}", fix="be patient")


def assert_stopped(job):
    finding = job.stopped_by("third-step")
    assert (finding.message, finding.fix) == ("step 3 has a largest weight above 0: True", "be patient")
