"""Checks that the first batch's pixels fit the model's normalisation, and its first layer's frozen statistics."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from types import CodeType
from typing import Any

import torch

from d2_ddp_guard.core import Finding
from d2_ddp_guard.step.calls import Call
from d2_ddp_guard.step.check import Check
from d2_ddp_guard.step.ground_truth import GroundTruth
from d2_ddp_guard.step.rules.pixels import Normalisation, Pixels, check_range, check_variance
from d2_ddp_guard.step.state import StepState

_MOST_IMAGES, _MOST_CHANNELS, _SAMPLES_A_SIDE = 4, 4, 128
_STEPS_WATCHED = 2


class PixelCheck(Check):
    """Checks the input range of a model that normalises it itself, as in detectron2, MMDetection and torchvision."""

    label = "the range of the pixels"

    def __init__(self, model: torch.nn.Module) -> None:
        self._model: Any = model
        self._modules: dict[str, Any] = {}
        self._seen: tuple[Pixels, Normalisation] | None = None
        self._has_batch = self._has_pixels = self._has_layer = False

    def modules(self) -> Mapping[str, torch.nn.Module]:
        """Returns the modules to hook: torchvision's input transform, and the BatchNorm after the first convolution."""
        named = list(self._model.named_modules())
        self._modules = {name: each for name, each in named if _is_torchvisions_transform(each)}
        if self._modules or _buffers_of(self._model):
            for (_, first), (name, second) in pairwise(named):
                is_stem = isinstance(first, torch.nn.Conv2d) and first.in_channels <= _MOST_CHANNELS
                if is_stem and type(second).__name__ in ("FrozenBatchNorm2d", "BatchNorm2d"):
                    self._modules[name] = second
        return self._modules

    def on_batch(self, step: StepState, call: Call, truths: Sequence[GroundTruth]) -> None:
        if self._has_batch:  # the first forward is over
            self.skip_until_step = math.inf if self._has_layer or step.number > _STEPS_WATCHED else 0
            return
        self._has_batch, buffers = True, _buffers_of(self._model)
        images = [each.image[0] for each in truths if isinstance(each.image, torch.Tensor) and each.image.dim() == 3]
        if images and buffers:
            names, tensors, is_first = buffers
            is_yacs = step.run.adapter.terms.settings_in == "yacs"
            keys = [f"model.{name}".upper() if is_yacs and "." not in name else f"model.{name}" for name in names]

            def judge(values: list[float]) -> list[Finding]:
                expected = Normalisation(values[0], values[1], keys[0], keys[1], is_first)
                return self._judge(step, Pixels(*values[2:]), expected)

            step.probes.add([*(each.detach().flatten()[0].float() for each in tensors), *_statistics(images)], judge)

    def after_module(self, step: StepState, name: str, output: Any) -> None:
        if self._has_layer:
            return
        module = self._modules[name]
        if not _is_torchvisions_transform(module):
            self._has_layer = True
            is_frozen = not (module.training and isinstance(module, torch.nn.BatchNorm2d))
            if is_frozen and module.weight is not None and module.running_mean is not None:
                spread = _thinned(output[0]).flatten(1).std(dim=1) / module.weight.detach().abs()
                # Caffe weights have their statistics folded in, so they show nothing about the input.
                has_statistics = module.running_mean.any().float()
                step.probes.add([spread.nanmedian(), has_statistics], partial(self._judge_layer, step, name))
        elif not self._has_pixels and hasattr(output[0], "image_sizes"):
            self._has_pixels, batch = True, output[0]
            mean, std = float(module.image_mean[0]), float(module.image_std[0])
            sized = zip(batch.tensors, batch.image_sizes, strict=True)
            images = [image[0, :height, :width] for image, (height, width) in sized]
            expected = Normalisation(mean, std, "image_mean", "image_std", is_first=True)
            step.probes.add(_statistics(images, mean, std), lambda values: self._judge(step, Pixels(*values), expected))

    def _judge(self, step: StepState, pixels: Pixels, expected: Normalisation) -> list[Finding]:
        self._seen = pixels, expected
        return _remembered(step, check_range(pixels, expected, step.run.adapter.terms.mapper))

    def _judge_layer(self, step: StepState, name: str, values: list[float]) -> list[Finding]:
        ratio, has_statistics = values
        if not (self._seen and has_statistics) or step.run.misfit:
            return []
        return _remembered(step, check_variance(ratio, name, *self._seen))


def _remembered(step: StepState, findings: list[Finding]) -> list[Finding]:
    """Returns `findings`, after storing the first in `run.misfit` as the likely cause of a later divergence."""
    step.run.misfit = next(iter(step.run.settings.apply_policy(findings)), None)
    return findings


def _buffers_of(model: Any) -> tuple[Sequence[str], list[torch.Tensor], bool] | None:
    """Returns the names and tensors of the mean and std that the model applies, or None if it has none.

    The third value is True if the model is known to normalise before doing anything else to its input.
    """
    if isinstance(model, torch.jit.ScriptModule):
        return None
    preprocessor = getattr(model, "data_preprocessor", None)
    tensors: Any = [getattr(preprocessor, name, None) for name in ("mean", "std")]
    if type(preprocessor).__module__.startswith("mmdet.") and all(map(torch.is_tensor, tensors)):
        return ("data_preprocessor.mean", "data_preprocessor.std"), tensors, True
    names, methods = ("pixel_mean", "pixel_std"), [type(model).forward]
    methods += filter(None, [getattr(type(model), "preprocess_image", None)])
    tensors = [getattr(model, name, None) for name in names]
    # A subclass may leave the buffers that it inherits unused.
    is_applied = any(_reads(getattr(each, "__code__", None), names[0]) for each in methods)
    if not (is_applied and all(map(torch.is_tensor, tensors))):
        return None
    return names, tensors, all(each.__module__.startswith("detectron2.modeling.") for each in methods)


def _reads(code: Any, name: str) -> bool:
    """True if `code` or code nested in it uses `name`. Before Python 3.12, a comprehension is nested code."""
    return isinstance(code, CodeType) and (name in code.co_names or any(_reads(each, name) for each in code.co_consts))


def _is_torchvisions_transform(module: torch.nn.Module) -> bool:
    return type(module).__module__ == "torchvision.models.detection.transform"


def _thinned(image: torch.Tensor) -> torch.Tensor:
    """Returns `image` as floats, subsampled to at most `_SAMPLES_A_SIDE` pixels a side."""
    stride = 1 + max(image.shape[-2:]) // _SAMPLES_A_SIDE
    return image.detach()[..., ::stride, ::stride].float()


def _statistics(images: Sequence[torch.Tensor], mean: float = 0.0, std: float = 1.0) -> list[torch.Tensor]:
    """Returns the fields of `Pixels` for `images`, after undoing their normalisation by `mean` and `std`."""
    values = torch.cat([_thinned(image).flatten() for image in images[:_MOST_IMAGES]]) * std + mean
    return [*torch.aminmax(values), values.mean(), values.std()]
