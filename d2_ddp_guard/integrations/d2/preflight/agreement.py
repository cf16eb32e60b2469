"""Checks that detectron2 ranks agree before the first step. All ranks must call each public function."""

import heapq
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from detectron2.data import MetadataCatalog

from d2_ddp_guard.core import Settings, flatten, plain
from d2_ddp_guard.distributed.rules.agreement import compare_classes, compare_hooks, compare_leniently, compare_records
from d2_ddp_guard.distributed.transport.comm import digest
from d2_ddp_guard.engine.preflight import Preflight
from d2_ddp_guard.engine.session import Session
from d2_ddp_guard.integrations.d2 import private
from d2_ddp_guard.integrations.d2.config import is_lazy, lazy
from d2_ddp_guard.integrations.d2.loading import datasets

# The training data is compared by its records, so that shards may have names of their own.
_MAY_DIFFER = re.compile(r"(.*\.)?(OUTPUT_DIR|SEED|DEVICE|NUM_WORKERS|(LOCAL|MACHINE)_RANK)|GUARD\..*|DATASETS\.TRAIN")
_TRAINING_SECTIONS = ("MODEL.", "SOLVER.", "INPUT.", "DATASETS.", "DATALOADER.", "TEST.")
# A LazyConfig may hold anything, so only what detectron2's own script trains by is compared.
_LAZY_COMPARED = re.compile(
    r"(model|optimizer|lr_multiplier|dataloader\.train|train\.(amp|ddp))\..*|train\.(max_iter|eval_period|init_checkpoint)"
)
_LAZY_MAY_DIFFER = re.compile(
    r"dataloader\.train\.(dataset|sampler)(\..*)?"
    r"|.*[._](seed|rank|device|device_ids|dir|num_workers|prefetch_factor|pin_memory|persistent_workers)"
)
# Other keys may differ on purpose. DDP refuses heads of different sizes, and the guard's ranks must act alike.
_MUST_AGREE = re.compile(r"(?i)guard\..*|model\.(roi_heads|retinanet|sem_seg_head)\.num_classes|model\.num_classes")
_SKETCH = 64


def agree_on_config(session: Session, cfg: Any) -> None:
    """Compares the ranks' configs. Different class counts or guard settings are an error, and other keys a warning."""
    rule = partial(compare_leniently, is_fatal=_MUST_AGREE.fullmatch)
    session.preflight.compare("the config", lambda: _config_facts(cfg, session.settings), rule)


def agree_on_trainer(session: Session, trainer: Any, anchor_generators: Mapping[str, Any], records: Any) -> None:
    """Compares the ranks' first and last iteration, class lists, anchors and hook order."""
    session.preflight.compare("the iterations", lambda: _iteration_facts(trainer))
    session.preflight.compare("classes", lambda: _class_facts(trainer, records), compare_classes)
    session.preflight.compare("anchors", lambda: _anchor_facts(anchor_generators), compare_leniently)
    session.preflight.compare(
        "hooks", lambda: [type(hook).__name__ for hook in private.hooks_of(trainer)], compare_hooks
    )


def agree_on_records(preflight: Preflight, records: Any) -> None:
    """Compares the ranks' training records. Each rank reads all of its own, so call it only if the checksums differ."""

    def facts() -> dict[str, Any]:
        digests = [_record_digest(record) for record in records]
        return {
            "count": len(digests),
            "first": _without_folders(plain(records[0].get("file_name"))),
            "order": digest(digests),
            "content": digest(sorted(digests)),
            "sketch": heapq.nsmallest(_SKETCH, set(digests)),
        }

    preflight.compare("the dataset", facts, compare_records)


def _config_facts(cfg: Any, settings: Settings) -> dict[str, Any]:
    """Returns the config values and guard settings to compare, without those that normally differ between ranks."""
    facts = {
        f"GUARD.{key}": value
        for key, value in flatten(settings.as_node())
        if not key.startswith(("WATCHDOG", "CHECKS"))
    }
    if is_lazy(cfg):
        compared = (each for each in lazy.leaves(cfg) if _LAZY_COMPARED.fullmatch(each[0]))
        return {key.lower(): value for key, value in facts.items()} | {
            key: _without_folders(value) for key, value in compared if not _LAZY_MAY_DIFFER.fullmatch(key)
        }
    for key, value in flatten(cfg) if isinstance(cfg, Mapping) else ():
        # A string outside these sections is something like a run's name or a logger's address.
        if not _MAY_DIFFER.fullmatch(key) and (key.startswith(_TRAINING_SECTIONS) or not isinstance(value, str)):
            facts[key] = _without_folders(plain(value))
    return facts


def _iteration_facts(trainer: Any) -> dict[str, str]:
    return {"resume iteration": str(trainer.start_iter), "last iteration": str(trainer.max_iter)}


def _class_facts(trainer: Any, records: Any) -> dict[str, Any]:
    names = [name for name in datasets.names_in(getattr(trainer, "cfg", None)) if name in MetadataCatalog]
    lists = {
        key: next(filter(None, (plain(MetadataCatalog.get(name).get(key)) for name in names)), None)
        for key in ("thing_classes", "stuff_classes")
    }
    return {"names": lists, "records": private.checksum_of(records)}


def _anchor_facts(anchor_generators: Mapping[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for name, generator in anchor_generators.items():
        # The anchors on the grid depend on the size of each rank's batch; what they are made from does not.
        cells = [cell for level in getattr(generator, "cell_anchors", ()) for cell in level.cpu().tolist()]
        facts[f"anchors of {name}"] = [[round(number, 2) for number in cell] for cell in cells]
        facts |= {f"anchor {key} of {name}": getattr(generator, key, None) for key in ("strides", "offset")}
    return facts


def _record_digest(record: Mapping[str, Any]) -> int:
    objects = [str(plain([each.get("bbox"), each.get("category_id")])) for each in record.get("annotations") or ()]
    return digest([_without_folders(plain(record.get("file_name"))), sorted(objects)])


def _without_folders(value: Any) -> Any:
    """Returns `value` with paths cut to their last part, and with object addresses removed.

    Machines may mount the same files in different places, and addresses differ between processes.
    """
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return os.path.basename(re.sub(r" at 0x[0-9a-f]+", "", value).rstrip("/")) if isinstance(value, str) else value
