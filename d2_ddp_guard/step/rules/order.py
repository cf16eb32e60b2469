"""Rules about which images the ranks read, and in which order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from d2_ddp_guard.core import Finding, Rule, Vocabulary, counted, listed, ranks_named

DATA_ORDER_SUSPECT = Rule(
    "data-order-suspect",
    "warning",
    cause="Ranks read the same batches, or shards that overlap; or every epoch has the same order.",
    unguarded="The run trains on a fraction of its batch or of its data, or never sees a new batch, and nothing says "
    "so.",
    remedy="Give the loader a distributed sampler with one seed for all ranks, and call its `set_epoch` before each "
    "epoch.",
)

FEWEST_BATCHES, FEWEST_KINDS_OF_BATCH = 4, 3
_CHANCE = 1e-6
_FEWEST_SHARED = 4
_SET_EPOCH = "call sampler.set_epoch(epoch) before each epoch"


@dataclass(frozen=True)
class SamplesRead:
    """The samples that one rank has read, and what is known of its sampler."""

    batches: Sequence[Sequence[int]]
    """The fingerprints of the images in each batch."""
    seed: int | None = None
    """The sampler's seed, if it gives each rank a share of one common shuffle, as `DistributedSampler` does."""
    reads_all: int = 0
    """The size of the dataset, if the sampler reads all of it on this rank. Otherwise 0."""
    dataset: int | None = None
    """The dataset's checksum, if known. Ranks that each hold their own shard may use different seeds."""


def check_same_batches(readings: Mapping[int, SamplesRead], terms: Vocabulary) -> Finding | None:
    """Returns a finding if two or more ranks read identical batches.

    A run that repeats one or two batches is not reported, since that is an overfitting test or a benchmark.
    """
    steps = min(2 * FEWEST_BATCHES, *(len(each.batches) for each in readings.values()))
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for rank, each in readings.items():
        groups.setdefault(tuple(map(tuple, each.batches[:steps])), []).append(rank)
    same = [ranks for read, ranks in groups.items() if len(set(filter(None, read))) >= FEWEST_KINDS_OF_BATCH]
    if steps < FEWEST_BATCHES or not (same := [ranks for ranks in same if len(ranks) > 1]):
        return None
    distinct = len(readings) - sum(len(ranks) - 1 for ranks in same)
    return DATA_ORDER_SUSPECT.finding(
        f"{ranks_named(same[0])} read the same batches, so {len(readings)} ranks do the work of {distinct}",
        evidence=[f"their first {steps} batches hold the same samples, in the same order"],
        fix=terms.shard_data if len(groups) == 1 else "give the sampler the global rank, and not the local one",
    )


def check_seeds(readings: Mapping[int, SamplesRead]) -> Finding | None:
    """Returns a finding if ranks that share a dataset shuffle it with different seeds, so that their shards overlap."""
    seeds = {rank: each.seed for rank, each in readings.items()}
    if None in seeds.values() or len(set(seeds.values())) == 1 or len({it.dataset for it in readings.values()}) > 1:
        return None
    missed = (1 - 1 / len(seeds)) ** len(seeds)
    return DATA_ORDER_SUSPECT.finding(
        f"the ranks' shards overlap, because each rank's sampler has its own seed: an epoch misses about "
        f"{missed:.0%} of the images",
        evidence=[listed([f"rank {rank} has seed {seed}" for rank, seed in seeds.items()], 4)],
        fix="give the sampler the same seed on every rank: each takes its share of one common shuffle",
    )


def check_overlap(readings: Mapping[int, SamplesRead], terms: Vocabulary) -> tuple[Finding | None, bool]:
    """Returns a finding if ranks read the same images within an epoch, and whether more batches could still show it.

    With repeat factors or sampling with replacement, and in a second epoch, an image returns to its own rank as readily
    as to any other. So only the reads before the first such return count. New images must also keep appearing, which
    rules out ranks that merely swap shards between epochs.
    """
    ranks, sizes = len(readings), {each.reads_all for each in readings.values()}
    size = sizes.pop() if len(sizes) == 1 else 0
    first_read: dict[int, int] = {}
    own: set[tuple[int, int]] = set()
    shared = new_since = 0
    for step, batches in enumerate(zip(*(each.batches for each in readings.values()), strict=False)):
        for read in ((rank, image) for rank, batch in enumerate(batches) for image in batch):
            if read in own:
                return None, False
            own.add(read)
            new_since += bool(shared) and read[1] not in first_read
            # Repeated augmentation gives copies of an image to several ranks at about the same step, on purpose.
            shared += read[1] in first_read and bool(size or step - first_read[read[1]] > 1)
            first_read.setdefault(read[1], step)
        enough = math.log(_CHANCE) / math.log(1 - 1 / ranks)
        if size:  # half of what ranks that each shuffle the whole dataset would share
            enough = max(_FEWEST_SHARED, (len(own) - size * (1 - (1 - len(own) / ranks / size) ** ranks)) / 2)
        if shared >= enough and 2 * new_since >= shared:
            finding = DATA_ORDER_SUSPECT.finding(
                "the ranks' shards overlap: they read the same images within one epoch",
                evidence=[
                    f"of the first {counted(len(own), 'image')} on {ranks} ranks, {shared} had been read by another "
                    "rank, and none by the same one"
                ],
                fix=terms.shard_data,
            )
            return finding, False
    return None, True


def epoch_not_set(epoch: int) -> Finding:
    return DATA_ORDER_SUSPECT.finding(
        "this epoch has the same batches as the two before, in the same order and on the same ranks",
        evidence=[f"the DistributedSampler shuffles by its epoch, which is still {epoch}"],
        fix=_SET_EPOCH,
    )


def order_repeats(images: int, period: int, terms: Vocabulary, *, is_reseeded: bool) -> Finding:
    reseeded = "the loader shuffles, so something resets its seed before each epoch: seed once, before training"
    return DATA_ORDER_SUSPECT.finding(
        "every epoch has the same batches, in the same order",
        evidence=[f"the first {images} images came again, in their order, after {counted(period, 'step')}"],
        fix=reseeded if is_reseeded else terms.shuffle_data,
    )
