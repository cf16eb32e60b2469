"""Serialises the values that ranks exchange.

Lists of ranks are run-length encoded, so that what each rank sends or receives does not grow with the job.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec

from d2_ddp_guard.core import Finding, Tag
from d2_ddp_guard.distributed.rules.collectives import RankSnapshot

_FINDING = "\0finding"


def dumps(value: Any) -> str:
    """Returns `value` as JSON. It may contain `Finding` objects, which `loads` restores."""
    return json.dumps(value, default=lambda finding: {_FINDING: [finding.to_json(), finding.tags.value]})


def loads(text: str) -> Any:
    def revive(fields: dict[str, Any]) -> Any:
        stored, tags = fields.get(_FINDING, (None, 0))
        return replace(Finding.from_json(stored), tags=Tag(tags)) if stored else fields

    return json.loads(text, object_hook=revive)


def as_runs(ranks: Sequence[int]) -> list[int]:
    """Encodes `ranks` as arithmetic runs: a flat list with the first rank, the step and the length of each run."""
    runs: list[int] = []
    for rank in ranks:
        if runs and runs[-1] == 1:
            runs[-2:] = rank - runs[-3], 2
        elif runs and rank == runs[-3] + runs[-2] * runs[-1]:
            runs[-1] += 1
        else:
            runs += rank, 1, 1
    return runs


def ranks_in(runs: Sequence[int]) -> list[int]:
    """Decodes the result of `as_runs`. The list is cached and shared between callers, so do not modify it."""
    return _expanded(*runs)


def pack(snapshot: RankSnapshot) -> Any:
    """Converts `snapshot` to JSON-ready values, with each channel's members encoded as runs. `unpack` reverses it."""
    fields = msgspec.to_builtins(snapshot)
    for channel in fields["channels"].values():
        channel["members"] = as_runs(channel["members"])
    return fields


def unpack(fields: Any) -> RankSnapshot:
    snapshot = msgspec.convert(fields, RankSnapshot)
    for channel in snapshot.channels.values():
        channel.members = ranks_in(channel.members)
    return snapshot


@lru_cache(maxsize=64)
def _expanded(*runs: int) -> list[int]:
    triples = zip(runs[::3], runs[1::3], runs[2::3], strict=True)
    return [first + step * index for first, step, length in triples for index in range(length)]
