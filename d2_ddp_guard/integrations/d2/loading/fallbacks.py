"""Records that may stand in for one whose image cannot be read."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

_MOST_FROM_A_LIST, _MOST_FROM_A_STREAM = 64, 8


def spread_over(records: Sequence[Any] | None) -> list[Any]:
    if records is None:
        return []
    return [records[index] for index in range(0, len(records), 1 + len(records) // _MOST_FROM_A_LIST)]


class FallbackRecords:
    """They take turns, so that no random state moves and no image is trained on much more than the others."""

    def __init__(self, records: Sequence[Any] = ()) -> None:
        self._records, self._is_stream, self._turn = list(records), not records, 0

    def offer(self, record: Any) -> None:
        if self._is_stream and len(self._records) < _MOST_FROM_A_STREAM:
            self._is_stream = False
            with suppress(Exception):  # a record that cannot be copied is no fallback
                self._records.append(copy.deepcopy(record))
                self._is_stream = True

    def in_turn(self) -> Iterator[Any]:
        for _ in self._records:
            self._turn += 1
            yield copy.deepcopy(self._records[self._turn % len(self._records)])
