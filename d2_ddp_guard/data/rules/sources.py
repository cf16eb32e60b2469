"""Datasets that cannot be loaded at all."""

from collections.abc import Iterable

from d2_ddp_guard.core import Finding, Rule, Terms, did_you_mean

DATASET_NOT_REGISTERED = Rule(
    "dataset-not-registered",
    "error",
    cause="A dataset name is misspelt, was registered in the parent process only, or lacks the comma of a tuple.",
    unguarded="`KeyError: Dataset '...' is not registered!`",
    remedy='Register it inside the function that `launch` runs. Write one name as `("name",)`.',
)
DATASET_UNREADABLE = Rule(
    "dataset-unreadable",
    "error",
    cause="A dataset's file is missing or is not COCO JSON, its function raises, or it has no images.",
    unguarded="A traceback from inside the loader, which may not name the file.",
    remedy="Correct the file or its path. `d2-guard fix` saves a COCO file again as plain UTF-8.",
)


def not_registered(name: str, registered: Iterable[str], terms: Terms) -> Finding:
    return DATASET_NOT_REGISTERED.finding(
        f'no dataset "{name}" is registered{did_you_mean(name, registered)}',
        fix="register it inside the function that launch() runs, so that every rank does; "
        f"with tools/train_net.py, {terms.register_coco}",
    )


def not_a_tuple(key: str, value: str) -> Finding:
    return DATASET_NOT_REGISTERED.finding(
        f'{key} is the string "{value}", so detectron2 would look for a dataset "{value[0]}"',
        fix=f'add the comma that makes it a tuple: ("{value}",)',
    )


def unreadable(source: str, reason: str, *, stack: str = "") -> Finding:
    return DATASET_UNREADABLE.finding(
        f"cannot read {source}: {reason}",
        stack=stack,
        fix="correct the dataset's file, its path or the function that loads it",
    )
