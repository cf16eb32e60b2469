"""`install()`: guards whatever this process and its children train, with no other line in the script."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from d2_ddp_guard.core import Settings, relay
from d2_ddp_guard.core.settings import by_keyword
from d2_ddp_guard.engine.installation import installation
from d2_ddp_guard.runtime.intercepting import intercept

_VARIABLE = "D2_GUARD_INSTALL"
_SITE = str(Path(__file__).parent / "_site")

# Where training starts in each library, and the function under `integrations` that stands in there. That is imported
# at the first call, so a process that only imports the library pays nothing.
_ENTRIES = {
    ("torch.nn.parallel", "DistributedDataParallel.__init__"): "auto.building:build_wrapper",
    ("d2_ddp_guard.ddp.wrapper", "GuardedDDP.__init__"): "auto.building:build_guarded_wrapper",
    ("torch.optim", "Optimizer.__init__"): "auto.building:build_optimizer",
    ("torch.nn", "Module.load_state_dict"): "auto.loads:load_state",
    ("torch.distributed.distributed_c10d", "_update_default_pg"): "auto.crashes:join_group",
    ("detectron2.config.config", "_get_args_from_config"): "d2.configs_seen:build_part",
    ("detectron2.config.lazy", "LazyConfig.load"): "d2.configs_seen:load_lazy",
    ("detectron2.engine.train_loop", "TrainerBase.before_train"): "d2.auto:before_train",
    ("detectron2.evaluation.evaluator", "inference_context"): "d2.scoring:enter_inference",
    ("mmengine.runner", "Runner.train"): "mm.auto:train",
    ("mmcv.runner", "EpochBasedRunner.run"): "mmcv1.runner:run",
    ("mmcv.runner", "IterBasedRunner.run"): "mmcv1.runner:run",
    ("lightning.pytorch", "Trainer._run"): "lightning.auto:run",
    ("pytorch_lightning", "Trainer._run"): "lightning.auto:run",
    ("transformers.trainer", "Trainer.train"): "hf.auto:train",
}


def install(*, output_dir: str | os.PathLike[str] | None = None, **settings: Any) -> None:
    """Guard any training that starts from here on, in this process and in the Python processes that it starts.

    Call it before the model is wrapped and the optimizer or the trainer built. A second call adds its arguments to
    those of the first. A `Guard`, hook or callback of the script's own wins over it.

    Args:
        output_dir: findings go to `guard/` under it. The default is the trainer's output folder, or else this one.
        settings: the fields of `Settings`, such as `ignore=["unused-parameters"]`.
    """
    os.environ.update(environment_for(output_dir, settings))
    install_as_inherited()
    if "IPython" in sys.modules:
        _integration("auto.crashes").watch_notebook()


def environment_for(output_dir: str | os.PathLike[str] | None, settings: Mapping[str, Any]) -> dict[str, str]:
    """The variables under which a Python process installs the guard by itself."""
    checked, inherited = Settings().updated(settings), _inherited()
    asked: dict[str, Any] = {
        "output_dir": os.path.abspath(output_dir) if output_dir else inherited["output_dir"],
        "settings": {**inherited["settings"], **{name: getattr(checked, name) for name in by_keyword(settings)}},
    }
    Settings().updated(asked["settings"])
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each != _SITE]
    return {_VARIABLE: json.dumps(asked), "PYTHONPATH": os.pathsep.join([_SITE, *(paths if any(paths) else [])])}


def install_as_inherited() -> None:
    asked = _inherited()
    installation.is_in_force = asked["settings"].pop("enabled", True)
    installation.output_dir, installation.settings = asked["output_dir"], asked["settings"]
    installation.watch_for_a_crash = lambda: _integration("auto.crashes").watch()
    if installation.is_in_force and relay.is_listening():
        installation.watch_for_a_crash()
    _watch_imports()


def _inherited() -> dict[str, Any]:
    return {"output_dir": None, "settings": {}, **json.loads(os.environ.get(_VARIABLE, "{}"))}


@cache
def _watch_imports() -> None:
    for (module, path), ours in _ENTRIES.items():
        register_post_import_hook(partial(_stand_in, path, ours), module)


def _stand_in(path: str, ours: str, module: Any) -> None:
    *owners, name = path.split(".")
    owner = reduce(lambda each, part: getattr(each, part, None), owners, module)
    if hasattr(owner, name):  # or it is another release, whose loop is then inferred
        intercept(owner, name, partial(_call, ours))


def _call(ours: str, stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if not installation.is_in_force:
        return stock(*arguments, **keywords)
    home, function = ours.split(":")
    return getattr(_integration(home), function)(stock, *arguments, **keywords)


def _integration(name: str) -> Any:
    return import_module(f"d2_ddp_guard.integrations.{name}")
