"""`d2-guard doctor`: is this machine fit to train on?"""

import argparse
import os
import platform
import socket
import sys
from importlib import import_module

from d2_ddp_guard.core import GuardError, hint_if_missing, lines_for
from d2_ddp_guard.frameworks import all_patches
from d2_ddp_guard.runtime import process

HELP = "print versions and devices, try detectron2's compiled ops, and test communication between ranks"
_PACKAGES = ("torch", "torchvision", "detectron2", "numpy", "cv2", "PIL")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ranks = (
        "the number of local ranks for the communication test; the default is one for each GPU, or 2 on a CPU; 1 "
        "skips it"
    )
    parser.add_argument("--ranks", "--num-gpus", type=int, metavar="N", help=ranks)
    parser.add_argument("--backend", choices=("nccl", "gloo"), help="the default is nccl where CUDA is available")
    parser.add_argument("--patches", action="store_true", help="only list what the guard changes in a process, and why")
    parser.epilog = (
        "It exits 1 if anything fails. To test communication between machines, run on each of them:\n"
        "`torchrun --nnodes ... -m d2_ddp_guard doctor`"
    )


def run(args: argparse.Namespace) -> int:
    if args.patches:
        for patch in all_patches():
            print(f"{patch.name} ({patch.owner}; {patch.scope.value})")
            print(lines_for(sys.stdout, [patch.purpose, *patch.targets], "    "), end="")
        return 0
    names = ", ".join(each.name for each in all_patches())
    patches = ("", f"the guard's patches, which `d2-guard doctor --patches` explains: {names}")
    lines = [*_versions(), patches, *_devices_and_ops()] if os.environ.get("LOCAL_RANK", "0") == "0" else []
    for state, text in lines:
        print(lines_for(sys.stdout, [text], f"{state:7} "), end="", flush=True)
    with hint_if_missing("the self-test"):
        import torch

        from d2_ddp_guard.distributed import launch, link_test

    on_gpus = torch.cuda.is_available() and args.backend != "gloo"
    ranks = args.ranks or (torch.cuda.device_count() if on_gpus else 2)
    alone = int(os.environ["WORLD_SIZE"]) == 1 if launch.under_torchrun() else ranks <= 1
    try:
        if alone:
            print("skipped broadcast and all-reduce: there is only one rank")
        else:
            launch.run_on_ranks(link_test.test_links, ranks, timeout=link_test.TIMEOUT, backend=args.backend)
    except GuardError as stop:
        process.tell_of_uncaught(stop)
        return 1
    return int(any(state == "FAILED" for state, _ in lines))


def _versions() -> list[tuple[str, str]]:
    from importlib import metadata  # every other command would wait 20 ms for it

    lines = [("", f"{socket.gethostname()}: {platform.platform()}, Python {platform.python_version()}")]
    try:
        lines.append(("ok", f"d2_ddp_guard {metadata.version('d2_ddp_guard')}"))
    except metadata.PackageNotFoundError:
        lines.append(("ok", "d2_ddp_guard, not installed: run from its source"))
    for name in _PACKAGES:
        try:
            lines.append(("ok", f"{name} {import_module(name).__version__}"))
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and error.name == name
            lines.append(("absent", name) if absent else ("FAILED", f"{name} does not import: {error}"))
    return lines


def _devices_and_ops() -> list[tuple[str, str]]:
    try:
        import torch
    except ImportError:
        return []
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    lines = [("", f"{os.cpu_count()} CPU cores, {len(gpus)} GPUs, CUDA {torch.version.cuda or 'absent'}")]
    for gpu in gpus:
        about = torch.cuda.get_device_properties(gpu)
        lines.append(("", f"{gpu}: {about.name}, {about.total_memory >> 30} GiB, sm_{about.major}{about.minor}"))
    lines += [("", f"{name}={os.environ[name]}") for name in sorted(os.environ) if name.startswith(("NCCL_", "GLOO_"))]
    rebuild = "build detectron2 and torchvision again for this torch and GPU"
    try:
        from d2_ddp_guard.integrations.d2.ops import try_compiled_ops

        for device in ["cpu", *gpus]:
            for name, fault in try_compiled_ops(device).items():
                trial = f"{name} on {device}"
                lines.append(("FAILED", f"{trial}: {fault}; {rebuild}") if fault else ("ok", trial))
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "detectron2":
            return [*lines, ("skipped", "compiled ops: no detectron2")]
        lines.append(("FAILED", f"compiled ops: {error}; {rebuild}"))
    return lines
