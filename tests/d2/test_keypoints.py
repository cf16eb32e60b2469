"""Keypoint metadata that cannot be meant."""

import pytest
from detectron2.data import DatasetMapper, MetadataCatalog
from detectron2.data import transforms as T

from d2_ddp_guard.data.checks import examine_training_data
from d2_ddp_guard.integrations.d2.config import needs
from d2_ddp_guard.integrations.d2.loading import datasets
from testing import detectors as d2
from tests.d2.helpers import assert_says, requirements_of

pytestmark = pytest.mark.usefixtures("empty_catalog")


EYES = ["nose", "left_eye", "right_eye"]
POINTS = [9, 9, 2, 5, 5, 2, 12, 5, 1]


@pytest.mark.parametrize(
    ("names", "pairs", "flip", "points", "said"),
    [
        (EYES, [], "horizontal", POINTS, "does not swap left_eye with right_eye"),
        (["LHip", "RHip", "Head"], [("LHip", "Head")], "horizontal", POINTS, "LHip with RHip"),
        (["topleft", "topright", "tip"], [], "horizontal", POINTS, "topleft with topright"),
        (["corner"] * 3, [], "horizontal", POINTS, "a name of its own"),
        (EYES, [EYES[1:]], "vertical", POINTS, "vertical flip"),
        (EYES, [EYES[1:]], "none", [0.5, 0.4, 2] * 3, "fractions"),
        (EYES, [EYES[1:]], "none", [9, 9, 0] * 3, "marked as labelled"),
        (EYES, [EYES[:0:-1]], "horizontal", POINTS, None),
        (EYES, [], "none", POINTS, None),
        (["head", "tail", "left_fin"], [], "horizontal", POINTS, None),
        (["l", "leg", "reg"], [], "vertical", POINTS, None),
    ],
    ids=str,
)
def test_keypoints_that_cannot_be_meant(shapes, names, pairs, flip, points, said):
    records = d2.shapes_records(shapes)
    for each in d2.objects_in(records):
        each["keypoints"] = points
    d2.register(records)
    MetadataCatalog.get("train").set(keypoint_names=names, keypoint_flip_map=pairs)
    head = {"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3, "INPUT.RANDOM_FLIP": flip}
    requirements = needs.requirements_of_config(d2.config(head))
    faults = examine_training_data([datasets.read_registered("train").table], requirements, None).faults
    assert_says([fault.finding for fault in faults], "keypoints-invalid", said)


@pytest.mark.parametrize(
    ("order", "said"), [([0, 2, 1], None), ([0, 1, 2], "does not swap"), (None, "has no keypoint_h")]
)
def test_the_built_mapper_wins_over_the_flip_map(shapes, order, said):
    records = d2.shapes_records(shapes)
    for each in d2.objects_in(records):
        each["keypoints"] = POINTS
    d2.register(records)
    MetadataCatalog.get("train").set(keypoint_names=EYES, keypoint_flip_map=[])
    options = {"use_keypoint": True, "keypoint_hflip_indices": order}
    mapper = DatasetMapper(True, augmentations=[T.RandomFlip()], image_format="BGR", **options)
    head = {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3,
        "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    }
    faults = examine_training_data(
        [datasets.read_registered("train").table], requirements_of(head, mapper), None
    ).faults
    assert_says([fault.finding for fault in faults], "keypoints-invalid", said)
