"""Finds an all-reduce that completed with a wrong sum, because its ranks passed different sizes or dtypes."""

from typing import Any

from d2_ddp_guard.core import Finding
from d2_ddp_guard.distributed.collectives import collective_log
from d2_ddp_guard.distributed.rules.collectives import clash
from d2_ddp_guard.distributed.stopping.inspector import RankInspector
from d2_ddp_guard.distributed.transport import wire
from d2_ddp_guard.distributed.transport.comm import Comm


class SumAudit:
    """Compares the ranks' all-reduce and reduce calls.

    Each vote carries a digest of those started so far. The calls themselves are sent only if the digests differ.
    """

    def __init__(self, comm: Comm) -> None:
        self._comm, self._differences = comm, 0

    def ballot(self) -> tuple[int, int]:
        """Returns the digest and its negation, so that a vote by maximum gives the highest and the lowest digest."""
        digest = sum(each.digest for each in collective_log.logs_among(self._comm.members)) % (1 << 62)
        return digest, -digest

    def compare(self, inspector: RankInspector) -> list[Finding]:
        """Gathers the ranks' recent calls, and returns a finding if two that were paired do not match.

        All ranks must call it when the digests differ. They may differ harmlessly, as when one rank starts its call
        before the vote and another after it, so only the 1st, 2nd, 4th... difference is examined.
        """
        self._differences += 1
        if self._differences & (self._differences - 1):
            return []
        group_logs, own = collective_log.logs_among(self._comm.members), inspector.outline()
        own.channels = {each.key: each.view() for each in group_logs}
        for log in group_logs:
            log.digest = 0
        return self._comm.gather_broadcast(wire.pack(own), _wrong_sums)


def _wrong_sums(told: dict[int, Any]) -> list[Finding]:
    """Looks for mismatched sums in the channels where all ranks have started the same number of calls."""
    snapshots = {rank: wire.unpack(each) for rank, each in told.items()}
    counts = [{key: channel.begun for key, channel in each.channels.items()} for each in snapshots.values()]
    in_step = {key for key, begun in counts[0].items() if all(each.get(key) == begun for each in counts)}
    for each in snapshots.values():
        each.channels = {key: each.channels[key] for key in sorted(in_step)}
    finding = clash(snapshots, "the call returned, with a sum that is wrong", sums_only=True)
    return [finding] if finding else []
