"""Which small groups carry a vote. gloo's all-reduce goes round a ring, which takes a hop for every member."""

from dataclasses import dataclass

FAN = 8


@dataclass(frozen=True)
class Branch:
    members: range
    """Positions among all ranks. The first carries the result up, and brings the total back down."""
    is_top: bool


def branches_of(position: int, size: int) -> list[Branch]:
    """From the lowest up. Up to `FAN` ranks form a single group."""
    branches, stride = [], 1
    while stride < size and position % stride == 0:
        span = stride * FAN
        first = position - position % span
        members = range(first, min(size, first + span), stride)
        if len(members) > 1:
            branches.append(Branch(members, is_top=span >= size))
        stride = span
    return branches
