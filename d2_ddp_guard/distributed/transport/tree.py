"""Arranges the ranks in a tree of small groups that carries a vote.

A single gloo group scales badly: it connects every pair of ranks, and its ring takes one hop for every member.
"""

FAN = 8


def branches_of(position: int, size: int) -> list[range]:
    """Returns the members of each group that `position` belongs to, from the leaves of the tree upwards.

    The first member of a group carries its result up the tree, and brings the total back down.
    """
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
    """Returns the other positions that share a group with `position`."""
    return {member for members in branches_of(position, size) for member in members} - {position}
