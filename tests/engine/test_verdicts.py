"""The table that says what becomes of a step's first error."""

import itertools
from dataclasses import fields

import pytest

from d2_ddp_guard.engine.verdicts import Facts, Fault, Verdict, verdict_on

FLAGS = [each.name for each in fields(Facts) if each.name != "fault"]


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("", Verdict.FAIL),
        ("sees_updates", Verdict.WAIT_FOR_UPDATE),
        ("sees_updates loop_raises", Verdict.FAIL),
        ("sees_updates user_skips", Verdict.FAIL),
        ("gradients_are_finite", Verdict.HARMLESS),
        ("gradients_are_finite user_stops", Verdict.FAIL),
        ("loop_passed_over user_skips", Verdict.PASSED_OVER),
        ("loop_passed_over user_stops", Verdict.FAIL),
        ("diverges_on_purpose sees_updates", Verdict.LET_DIVERGE),
    ],
)
def test_a_bad_loss(flags, verdict):
    assert verdict_on(Facts(fault=Fault.BAD_LOSS, **dict.fromkeys(flags.split(), True))) is verdict


def test_no_error_passes_and_only_a_range_test_excuses_another():
    for values in itertools.product((False, True), repeat=len(FLAGS)):
        flags = dict(zip(FLAGS, values, strict=True))
        assert verdict_on(Facts(fault=Fault.NONE, **flags)) is Verdict.PASS
        expected = Verdict.LET_DIVERGE if flags["diverges_on_purpose"] else Verdict.FAIL
        assert verdict_on(Facts(fault=Fault.OTHER, **flags)) is expected
