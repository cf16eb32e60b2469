"""Anchors that are bad in a single step, in the middle of a run, are found in that step."""

import copy
import math
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from detectron2.engine import HookBase
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.structures import Boxes

from d2_ddp_guard.step.probes import Probes
from testing import detectors as d2

FAULT = 6


def with_height(tensors, height):
    """Returns a copy in which one anchor has this height. Stock detectron2 asserts only on widths."""
    tensors = [each.clone() for each in tensors]
    tensors[0][0, 3] = tensors[0][0, 1] + height
    return tensors


class Flipping(DefaultAnchorGenerator):
    def _grid_anchors(self, sizes):
        return with_height(super()._grid_anchors(sizes), -1)


def hook(rpn, height=-1):
    def spoil(_, __, levels):
        return [Boxes(each) for each in with_height([level.tensor for level in levels], height)]

    return rpn.anchor_generator.register_forward_hook(spoil)


def thin_but_sound(rpn):
    return hook(rpn, height=0.01)


def buffer(rpn):
    cells = rpn.anchor_generator.cell_anchors
    return patch.dict(cells._buffers, {"0": with_height(list(cells), -1)[0]})


def stride(rpn):
    """So far from the origin, float32 rounds both edges of an anchor to one number."""
    generator = rpn.anchor_generator
    return patch.object(generator, "strides", [2**40, *generator.strides[1:]])


def subclass(rpn):
    rpn.anchor_generator.__class__ = Flipping
    return nullcontext()


def method_of_the_class(rpn):
    stock = DefaultAnchorGenerator._grid_anchors
    return patch.object(DefaultAnchorGenerator, "_grid_anchors", lambda *given: with_height(stock(*given), -1))


def method_of_the_instance(rpn):
    stock = rpn.anchor_generator._grid_anchors
    return patch.object(rpn.anchor_generator, "_grid_anchors", lambda sizes: with_height(stock(sizes), 0))


def another_generator(rpn, kind=Flipping):
    generator = copy.deepcopy(rpn.anchor_generator)
    generator.__class__ = kind
    return patch.dict(rpn._modules, anchor_generator=generator)


def another_sound_generator(rpn):
    return another_generator(rpn, DefaultAnchorGenerator)


class InOneStep(HookBase):
    def __init__(self, change):
        self._change = change

    def before_step(self):
        if self.trainer.iter == FAULT:
            self._context = self._change(self.trainer.model.proposal_generator)
            self._context.__enter__()

    def after_step(self):
        if self.trainer.iter == FAULT:
            self._context.__exit__(None, None, None)


def train(rank, shapes, way, change):
    d2.register(d2.shapes_records(shapes))
    trainer = d2.build(way, {"SOLVER.MAX_ITER": FAULT + 2})
    trainer.register_hooks([InOneStep(change)])
    return d2.finish(trainer)["proposal_generator.rpn_head.conv.weight"].tobytes()


@pytest.mark.parametrize(
    "change", [hook, buffer, stride, subclass, method_of_the_class, method_of_the_instance, another_generator]
)
def test_bad_anchors_stop_the_step_in_which_they_appear(ranks, shapes, change):
    assert ranks(train, shapes, "hook", change, size=1).stopped_by("anchors-invalid").iteration == FAULT


@pytest.mark.parametrize("change", [thin_but_sound, another_sound_generator])
def test_sound_anchors_that_change_train_as_in_stock(ranks, shapes, change):
    ours, stock = (ranks(train, shapes, way, change, size=1) for way in ("hook", "stock"))
    assert ours.rules() == [] and ours.results == stock.results


def is_read_in_full(boxes):
    probes = Probes()
    probes.add_boxes([boxes[:1], boxes[1:]], lambda _: ["read"])
    (probe,), _ = probes.take()
    return bool(probe.judge([each.item() for each in probe.tensors]))


@pytest.mark.parametrize("box", [[-3.0, -2.0, 4.0, 5.0], [-3.0, -2.0, 4.0, 5.0, -90.0]], ids=["upright", "rotated"])
def test_the_reduction_misses_no_bad_number(box):
    sound = torch.tensor([box] * 40)
    assert not is_read_in_full(sound)
    faults = [(column, value) for column in range(len(box)) for value in (math.nan, math.inf, -math.inf)]
    for column, value in [*faults, (2, -3.0), (3, -2.0)]:
        boxes = sound.clone()
        boxes[17, column] = value
        assert is_read_in_full(boxes), (column, value)
