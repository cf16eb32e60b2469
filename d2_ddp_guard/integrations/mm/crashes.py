"""A COCO dataset whose `metainfo` names none of its classes crashes as it is built, before any hook is called."""

from collections.abc import Iterator, Mapping
from typing import Any

from d2_ddp_guard.core import Finding, errors_in
from d2_ddp_guard.integrations.mm import datasets, private
from d2_ddp_guard.integrations.mm.rules import check_metainfo

_KEY = "train_dataloader.dataset"


def explain_building(error: Exception, cfg: Any) -> list[Finding]:
    """Stock says only "need at least one array to concatenate". Empty for any other failure."""
    dataset = private.emptied_dataset_behind(error)
    if dataset is None or not datasets.is_stock_coco(dataset):
        return []
    named = _files_in((cfg.get("train_dataloader") or {}).get("dataset"), _KEY)
    source = datasets.Source(dataset, next((key for key, file in named if dataset.ann_file.endswith(file)), _KEY), [])
    datasets.read(source)
    return errors_in(list(check_metainfo(source.selection, dataset.ann_file))) if source.selection else []


def _files_in(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if not isinstance(node, Mapping):
        return
    if node.get("ann_file"):
        yield key, str(node["ann_file"])
    yield from _files_in(node.get("dataset"), f"{key}.dataset")
    for index, part in enumerate(node.get("datasets") or ()):
        yield from _files_in(part, f"{key}.datasets.{index}")
