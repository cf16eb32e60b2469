"""Semantic labels that cannot be meant."""

from functools import partial

import pytest

from d2_ddp_guard.data.checks import examine_training_data
from d2_ddp_guard.data.probing import Probing
from d2_ddp_guard.integrations.d2.config import needs
from d2_ddp_guard.integrations.d2.loading import datasets
from testing import detectors as d2
from tests.d2.helpers import SEMANTIC, assert_says, labelled_records

pytestmark = pytest.mark.usefixtures("empty_catalog")


@pytest.mark.parametrize(
    ("values", "overrides", "said"),
    [
        ([(0, 255), (0, 0)], {}, "save the foreground as 1"),
        ([(0, 255)], {"MODEL.SEM_SEG_HEAD.NUM_CLASSES": 1}, "NUM_CLASSES to 2"),
        ([(255, 255)], {}, "nothing is left"),
        ([(0, 0), (0, 0)], {}, "nothing but class 0"),
        ([(0, 1)], {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": 0}, "IGNORE_VALUE to 255"),
        ([(0, 9)], {"suffix": "jpg"}, "JPEG"),
        ([(0, 255), (0, 0), (1, 255)], {}, None),
        ([(0, 1), (0, 2)], {"MODEL.SEM_SEG_HEAD.IGNORE_VALUE": 0}, None),
    ],
    ids=str,
)
def test_labels_that_cannot_be_meant(tmp_path, values, overrides, said):
    d2.register(labelled_records(tmp_path, values, overrides.pop("suffix", "png")), names=None)
    requirements = needs.requirements_of_config(d2.config({**SEMANTIC, **overrides}))
    faults = examine_training_data([datasets.read_registered("train").table], requirements, Probing()).faults
    assert_says([fault.finding for fault in faults], "semantic-label-invalid", said)


def train_on_white_masks(rank, folder, remaps):
    def remap(sample, _):
        sample["sem_seg"][sample["sem_seg"] == 255] = int(remaps)

    d2.register(labelled_records(folder, [(0, 255)] * 4), names=None)
    mapper = partial(d2.Mapper, after=remap if remaps else None)
    d2.finish(d2.build("hook", {**SEMANTIC, "SOLVER.MAX_ITER": 1}, mapper=mapper))


@pytest.mark.parametrize("remaps", [False, True])
def test_a_mapper_may_give_255_its_class(ranks, tmp_path, remaps):
    findings = ranks(train_on_white_masks, tmp_path, remaps, size=1).findings(0)
    assert [each.rule for each in findings if each.severity != "note"] == ["semantic-label-invalid"] * (not remaps)
