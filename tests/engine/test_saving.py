"""No weights are lost: a mask is saved, and the weights of a refused checkpoint are kept beside it."""

import math
from pathlib import Path

import pytest
import torch

from d2_ddp_guard import Guard, GuardError
from testing import ways

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def save_after(change, at_the_start=0.0, **options):
    net = ways.Net()
    net.prior = torch.nn.Parameter(torch.tensor([0.0, at_the_start]))
    with Guard(net, **options) as guard:
        ways.fit(net, guard.steps(ways.batches(2)))
        net.prior.data[0] = change
        save_after.net = net
        guard.before_saving()
    return guard.findings


@pytest.mark.parametrize(("change", "at_the_start"), [(1, -math.inf), (1, math.inf), (-math.inf, 0)])
def test_infinities_that_are_meant_are_saved(change, at_the_start):
    assert save_after(change, at_the_start, output_dir="out") == []


@pytest.mark.parametrize(("change", "at_the_start"), [(math.nan, 0), (math.inf, 0), (math.nan, -math.inf)])
@pytest.mark.parametrize("output_dir", ["out", None])
def test_the_weights_of_a_refused_save_are_written_under_another_name(change, at_the_start, output_dir):
    with pytest.raises(GuardError, match="no checkpoint was written") as stop:
        save_after(change, at_the_start, output_dir=output_dir)
    [path] = Path(output_dir or ".", "guard").glob("refused-*.pth")
    assert str(path) in stop.value.findings[0].evidence[-1]
    expected = save_after.net.state_dict()
    torch.testing.assert_close(torch.load(path, weights_only=True), expected, rtol=0, atol=0, equal_nan=True)


def test_a_save_goes_ahead_if_the_weights_cannot_be_kept_elsewhere():
    Path("guard").write_text("a file of the user's")
    [finding] = save_after(math.nan)
    assert finding.severity == "warning" and "written all the same" in finding.evidence[-1]


def test_a_save_that_the_user_allows_is_not_said_to_be_refused():
    [finding] = save_after(math.nan, output_dir="out", warn=["training-diverged"])
    assert "no checkpoint" not in finding.message and not list(Path("out").rglob("*.pth"))


def test_a_mask_is_not_blamed_for_a_bad_batch():
    net = ways.Net()
    net.prior = torch.nn.Parameter(torch.tensor([-math.inf]))
    with pytest.raises(GuardError) as stop, Guard(net) as guard:
        ways.fit(net, guard.steps(ways.batches(3, nan_at=2)))
    assert "the batch itself holds NaN or infinite values" in stop.value.findings[0].evidence
    assert "prior" not in str(stop.value)
