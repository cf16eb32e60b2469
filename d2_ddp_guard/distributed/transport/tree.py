"""Which small groups carry a vote. One gloo group connects every pair, and its ring takes a hop for every member."""

FAN = 8


def branches_of(position: int, size: int) -> list[range]:
    """The members of each, from the lowest up. The first carries the result up, and brings the total back down."""
    branches, stride = [], 1
    while stride < size and position % stride == 0:
        span = stride * FAN
        first = position - position % span
        members = range(first, min(size, first + span), stride)
        if len(members) > 1:
            branches.append(members)
        stride = span
    return branches


def peers_of(position: int, size: int) -> set[int]:
    return {member for members in branches_of(position, size) for member in members} - {position}
