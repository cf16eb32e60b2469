"""Declares every change that the guard makes to the whole process.

`registry.py` applies and undoes them, and takes only what is declared as a `Patch`. The methods in which a framework's
training starts are declared in `frameworks.py`. `d2-guard doctor` and docs/patches.md print both tables.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum


class Scope(Enum):
    """How long a patch stays in place."""

    INSTALL = "from `install()` until `uninstall()`"
    LOOP = "while the guard detects the steps by itself: under `install()`, and in the Hugging Face `Trainer`"
    GUARD = "until the last guard is closed"
    RANKS = "on several ranks, until the last guard is closed"
    LAST_GUARD = "until the last guard is garbage-collected"
    WRAPPER = "from the first guarded DDP wrapper until `uninstall()`, if no `GuardedDDP` is alive then"
    PROCESS = "from the first guard until `uninstall()` or exit"
    SEARCH = "in the first steps of a model"
    CALL = "during one call"


@dataclass(frozen=True)
class Patch:
    """One change to the process, with the reason for it."""

    name: str
    owner: str
    """The package of d2_ddp_guard, or the framework's integration, that asks for it."""
    scope: Scope
    purpose: str
    targets: tuple[str, ...]
    """What it changes, as `module:attribute`. A `*` stands for names that are found at run time."""
    serves: tuple[str, ...] = ()
    """The ids of the only rules that need it. If it is empty, the guard as a whole needs it."""

    def is_needed(self, ignored_rules: Collection[str]) -> bool:
        """False if the user ignores every rule that this patch serves."""
        return not self.serves or any(rule not in ignored_rules for rule in self.serves)


BEFORE_UPDATE = Patch(
    "before-update",
    "engine",
    Scope.GUARD,
    "Checks the gradients before any optimizer applies them.",
    ("torch.optim.optimizer:_global_optimizer_pre_hooks",),
)
AFTER_UPDATE = Patch(
    "after-update",
    "engine",
    Scope.LOOP,
    "Detects the end of a training step, in a loop that does not call the guard.",
    ("torch.optim.optimizer:_global_optimizer_post_hooks",),
)
BACKWARD = Patch(
    "backward", "engine", Scope.LOOP, "Runs the step's checks after backward.", ("torch.autograd:backward",)
)
LOSS_SCALE = Patch(
    "loss-scale",
    "engine",
    Scope.LOOP,
    "Finds the `GradScaler`, and the loss before it is scaled.",
    ("torch.amp:GradScaler.scale", "torch.cuda.amp:GradScaler.scale"),
)
NEXT_BATCH = Patch(
    "next-batch",
    "engine",
    Scope.LOOP,
    "Times the wait for each batch, and finds the loader's dataset.",
    ("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",),
)
MODULE_CALLS = Patch(
    "module-calls",
    "runtime",
    Scope.SEARCH,
    "Finds the model that is trained, the module that takes the targets, and layers that are used but not registered "
    "in the model.",
    ("torch.nn:Module._call_impl",),
)
DDP_METHODS = Patch(
    "ddp-methods",
    "ddp",
    Scope.WRAPPER,
    "Handles unused parameters in a DDP wrapper that is not converted to `GuardedDDP`, and in a subclass's own "
    "`train_step`.",
    (
        "torch.nn.parallel:DistributedDataParallel.forward",
        "torch.nn.parallel:DistributedDataParallel.join_hook",
        "torch.nn.parallel:DistributedDataParallel.register_comm_hook",
    ),
)
NEW_WRAPPERS = Patch(
    "new-wrappers",
    "ddp",
    Scope.WRAPPER,
    "Detects other DDP wrappers that all-reduce on the same process group.",
    ("torch.nn.modules.module:_global_module_registration_hooks",),
)
COLLECTIVE_LOG = Patch(
    "collective-log",
    "distributed",
    Scope.RANKS,
    "Records each collective, to prove a deadlock and to say where a rank died.",
    ("torch.distributed:ProcessGroup.*", "torch.distributed:Work.wait", "torch.distributed:_broadcast_coalesced"),
)
SIGNALS = Patch(
    "signals",
    "runtime",
    Scope.RANKS,
    "Turns SIGINT and SIGTERM into exceptions, unless the script handles them, so that the ranks stop together.",
    ("signal:SIGINT", "signal:SIGTERM"),
)
NATIVE_CRASHES = Patch(
    "native-crashes",
    "distributed",
    Scope.PROCESS,
    "On several ranks, writes the stack of a segmentation fault where the other ranks can read it.",
    ("faulthandler:enable",),
)
EXIT_HOOKS = Patch(
    "exit-hooks",
    "runtime",
    Scope.PROCESS,
    "Tells the other ranks of an uncaught exception, and prints the summary at exit.",
    ("sys:excepthook", "atexit:register"),
)
WORKER_ERRORS = Patch(
    "worker-errors",
    "engine",
    Scope.GUARD,
    "Explains an exception from inside the loader worker that raised it, while its stack frames still exist.",
    ("torch._utils:ExceptionWrapper.__init__",),
)
COCO_SCORES = Patch(
    "coco-scores",
    "step",
    Scope.LAST_GUARD,
    "Explains a low score, and gives the AP without copies of training images, also after training.",
    (
        "pycocotools.cocoeval:COCOeval.evaluate",
        "pycocotools.cocoeval:COCOeval.summarize",
        "faster_coco_eval.core.cocoeval:COCOeval.evaluate",
        "faster_coco_eval.core.cocoeval:COCOeval.summarize",
    ),
    serves=("scores-mismatched", "predictions-not-gathered", "splits-overlap"),
)
ENVIRONMENT = Patch(
    "environment",
    "installer",
    Scope.INSTALL,
    "Sets `D2_GUARD_INSTALL` and extends `PYTHONPATH`, so that child processes install the guard.",
    ("os:environ",),
)
NOTEBOOK = Patch(
    "notebook",
    "installer",
    Scope.INSTALL,
    "Explains an exception raised in a notebook cell.",
    ("IPython:InteractiveShell.events",),
)
RANK_ALONE = Patch(
    "rank-alone",
    "diagnosis",
    Scope.CALL,
    "Lets one rank run a failed step again with no other rank, in a diagnosis or a replay.",
    ("torch.distributed:ProcessGroup.*", "torch.distributed:get_rank"),
)
RERUN_DEADLINE = Patch(
    "rerun-deadline",
    "diagnosis",
    Scope.CALL,
    "Ends a diagnosis that has run out of time.",
    ("torch.nn.modules.module:_global_forward_pre_hooks",),
)
WIDER_AUTOCAST = Patch(
    "wider-autocast",
    "diagnosis",
    Scope.CALL,
    "Runs a forward pass in bfloat16 or float32 in place of float16, in a diagnosis or to recover from an overflow.",
    ("torch:autocast.__enter__",),
)
CPU_RANKS = Patch(
    "cpu-ranks",
    "detectron2",
    Scope.CALL,
    "Lets the constructor of `GuardedTrainer` wrap a model that is on the CPU.",
    ("detectron2.engine.defaults:DistributedDataParallel",),
)
PREFLIGHT_DATA = Patch(
    "preflight-data",
    "detectron2",
    Scope.CALL,
    "Reuses datasets that the checks before training have loaded, and lets one rank try out a mapper or an evaluator.",
    (
        "detectron2.data:DatasetCatalog",
        "detectron2.data.dataset_mapper:*",
        "detectron2.evaluation.pascal_voc_evaluation:*",
    ),
)
LOOP_LOG = Patch(
    "loop-log",
    "detectron2",
    Scope.CALL,
    "Hides the traceback that `trainer.train()` logs when the guard stops the run, since the guard prints its own "
    "message.",
    ("detectron2.engine.train_loop:*",),
)

ALL = tuple(each for each in list(globals().values()) if isinstance(each, Patch))
