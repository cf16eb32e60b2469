"""Notices, under `install()`, a model that a script builds and scores without loading its weights."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from detectron2.utils import comm

from d2_ddp_guard.core import Reporter
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.integrations.d2.config import terms_of, value_at
from d2_ddp_guard.runtime import process
from d2_ddp_guard.step.rules.learning import scored_as_built


def enter_inference(enter: Callable[..., Any], model: torch.nn.Module) -> Any:
    """Wraps `inference_context`, which every stock evaluation enters."""
    cfg = installation.framework_config
    if installation.may_infer and cfg is not None and _is_as_built(model):
        terms = terms_of(cfg, model)
        if weights := value_at(cfg, terms.weights):
            findings = installation.apply_policy([scored_as_built(weights, terms)])
            process.report_without_a_job(findings, Reporter(installation.folder(), comm.get_rank()))
    return enter(model)


def _is_as_built(model: torch.nn.Module) -> bool:
    """True if every bias and normalisation is still the constant that detectron2 starts it from."""
    tensors = chain(model.parameters(), model.buffers())
    vectors = [each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter) and each.dim() == 1]
    vectors = [each for each in vectors if len(each) > 1 and each.is_floating_point() and not each.is_meta]
    return len(vectors) > 1 and all(bool((each == each[0]).all()) for each in vectors)
