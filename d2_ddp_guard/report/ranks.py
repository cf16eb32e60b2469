"""The table of ranks. Of many, those that stand out are shown, and the rest are folded away."""

from dataclasses import dataclass

from d2_ddp_guard.report.folder import Folder
from d2_ddp_guard.stored.runs import Counts, Run

_MOST_UNFOLDED, _MOST_ROWS, _MOST_FILES = 16, 2048, 50


@dataclass
class Row:
    rank: int
    run: Run | None
    blamed: bool
    absence: str


@dataclass
class RankTable:
    count: int
    notable: list[Row]
    rest: list[Row]
    without_record: int
    totals: Counts
    lost_files: list[str]
    lost_count: int


def table_of(folder: Folder) -> RankTable | None:
    runs = folder.runs
    known = {*range(min(folder.ranks or 0, _MOST_ROWS)), *runs}
    known |= {rank for rank, log in folder.logs.items() if log.latest}
    blamed = {error.rank for error in folder.errors if error.rank is not None}
    if not known:
        return None
    order = sorted(known | blamed)
    silent, left_over = [rank for rank in order if rank not in runs], set(folder.earlier_runs)
    extremes = [
        max(runs, key=lambda rank: getattr(runs[rank], measure))
        for measure in ("data_seconds", "compute_seconds", "peak_memory")
        if runs
    ]
    notable = set(list(dict.fromkeys([*sorted(blamed)[:8], *extremes, *silent[:4], *order]))[:_MOST_UNFOLDED])

    def row(rank: int) -> Row:
        absence = "only an earlier run's record" if rank in left_over else "no record"
        return Row(rank, runs.get(rank), rank in blamed, absence)

    lost = list(dict.fromkeys(name for run in runs.values() for name in run.lost_files))
    count = max(folder.ranks or 0, len(order))
    return RankTable(
        count=count,
        notable=[row(rank) for rank in order if rank in notable],
        rest=[row(rank) for rank in order if rank not in notable][:_MOST_ROWS],
        without_record=count - len(runs),
        totals=Counts(
            # All ranks skip a step together.
            skipped_steps=max((run.counts.skipped_steps for run in runs.values()), default=0),
            dropped_objects=sum(run.counts.dropped_objects for run in runs.values()),
            replaced_images=sum(run.counts.replaced_images for run in runs.values()),
        ),
        lost_files=lost[:_MOST_FILES],
        lost_count=len(lost),
    )
