"""A diagnosis counts and splits the images of a batch rightly, or says that it cannot."""

import pytest
import torch

from d2_ddp_guard import Guard, GuardError


class Detector(torch.nn.Conv2d):
    """`unpack` gives the pixels, and each object's image and box."""

    def __init__(self, unpack):
        super().__init__(3, 4, 8)
        self.unpack = unpack

    def forward(self, *arguments, **keywords):
        images, owners, boxes = self.unpack(*arguments, **keywords)
        predicted = super().forward(images).flatten(1)
        matched = predicted.mean(0) if owners is None else predicted[owners.long()]
        return {"loss": predicted.square().mean() + (matched - boxes).square().sum()}


def failure_of(unpack, *arguments, **keywords):
    model = Detector(unpack)
    with pytest.raises(GuardError) as stop, Guard(model) as guard:
        for _ in guard.steps([None]):
            model(*arguments, **keywords)["loss"].backward()
    return stop.value.findings[0]


def objects(owners):
    """The last object, which is in image 2, has a NaN."""
    boxes = torch.rand(len(owners), 4)
    boxes[-1, 0] = torch.nan
    return torch.tensor(owners).float(), boxes


@pytest.mark.parametrize("owners", [[0, 0, 1, 1, 1, 2, 2], [0, 0, 1, 2]], ids=["more objects", "as many as images"])
def test_a_flat_batch_is_split_by_its_index_and_its_file_is_named(owners):
    owners, boxes = objects(owners)
    batch = {"batch_idx": owners, "bboxes": boxes, "masks": torch.zeros(len(boxes), 1, 8, 8)}
    batch |= {"img": torch.rand(4, 3, 8, 8), "im_file": tuple(f"images/{each}.jpg" for each in range(4))}
    finding = failure_of(lambda batch: (batch["img"], batch["batch_idx"], batch["bboxes"]), batch)
    assert "run one by one, 1 of the 4 images fails: see below" in finding.evidence
    assert finding.examples == ({"image_in_batch": 2, "file_name": "images/2.jpg"},)


def test_a_table_whose_first_column_is_the_image_is_split_by_it():
    owners, boxes = objects([0, 0, 1, 2, 2])
    table = torch.column_stack([owners, torch.ones(5), boxes])
    finding = failure_of(lambda batch: (batch[0], batch[1][:, 0], batch[1][:, 2:]), (torch.rand(4, 3, 8, 8), table))
    assert finding.examples == ({"image_in_batch": 2},) and table[:, 0].tolist() == owners.tolist()


def test_objects_of_unknown_images_are_not_blamed_on_every_image():
    boxes = objects([0, 0, 1, 2, 2])[1]
    finding = failure_of(lambda boxes, images: (images, None, boxes), boxes=boxes, images=torch.rand(4, 3, 8, 8))
    assert "the images of this batch could not be run one by one" in finding.evidence


def test_rows_are_not_called_images_where_nothing_shows_how_many_there_are():
    batch = {"boxes": objects([0, 0, 1, 2, 2])[1], "pixels": torch.rand(4, 192)}
    finding = failure_of(lambda batch: (batch["pixels"].view(-1, 3, 8, 8), None, batch["boxes"]), batch)
    assert "the images of this batch could not be run one by one" in finding.evidence
