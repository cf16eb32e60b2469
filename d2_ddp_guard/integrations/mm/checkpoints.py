"""Compares what a Runner was asked to load or resume with what it then holds."""

import os
from collections.abc import Iterator
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import find_latest_checkpoint

from d2_ddp_guard.core import Finding, near
from d2_ddp_guard.integrations.mm.rules import BATCH_TERMS
from d2_ddp_guard.step import loading
from d2_ddp_guard.step.rules import loading as rules


def check_what_was_loaded(runner: Any) -> Iterator[Finding]:
    """Yields findings if the model, optimizer or iteration does not fit what the Runner was asked to load or resume.

    A checkpoint that is not a local file, such as a URL, is not compared with the model. MMEngine's own log covers it.
    """
    model, cfg = runner.model.module if is_model_wrapper(runner.model) else runner.model, runner.cfg
    yield from rules.check_steps_left(runner.iter, runner.max_iters, BATCH_TERMS)
    if runner.iter >= runner.max_iters or loading.has_trained(model):
        return
    path = cfg.get("load_from") or (find_latest_checkpoint(runner.work_dir) if runner.iter else None)
    if isinstance(path, str) and os.path.isfile(path):
        file = loading.read(path)
        load = loading.compare(file, file.get("state_dict", file), model)
        if runner.iter:
            yield from rules.check_resumed_shapes(load, near(path), BATCH_TERMS)
        # If names fit but values differ, a hook has changed them, since the Runner always loads the file.
        elif (load.loaded or not load.fitting) and (finding := rules.check_load(load, path, "backbone.", BATCH_TERMS)):
            yield finding
    wrapper = cfg.get("optim_wrapper")
    options = wrapper.get("optimizer") if isinstance(wrapper, dict) else None
    if runner.iter and isinstance(options, dict) and not (cfg.get("auto_scale_lr") or {}).get("enable"):
        asked = {"lr": (BATCH_TERMS.learning_rate, options.get("lr"))}  # schedulers may change the other options
        rates = None if runner.param_schedulers else [group["lr"] for group in runner.optim_wrapper.param_groups]
        yield from loading.check_optimizer(runner.optim_wrapper, asked, rates, BATCH_TERMS)
