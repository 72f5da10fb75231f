"""The ranks as a tree, up which small values merge. A rank receives from four children at most.

A gather would bring every rank as many values as there are ranks, and gloo's all-reduce goes round a ring of them all.
Each subtree is a run of consecutive ranks, so values merge in the ranks' order.
"""

from functools import cache
from typing import NamedTuple

_BRANCHES = 4


class Node(NamedTuple):
    parent: int | None
    subtrees: list[range]  # the first rank of each is a child


@cache
def node_of(rank: int, world_size: int) -> Node:
    parent = None
    own = range(world_size)
    while own.start != rank:
        parent = own.start
        own = next(each for each in _subtrees(own) if rank in each)
    return Node(parent, _subtrees(own))


def _subtrees(tree: range) -> list[range]:
    below = tree[1:]
    size = max(1, -(-len(below) // _BRANCHES))
    return [below[start : start + size] for start in range(0, len(below), size)]


def store_poll_seconds(world_size: int) -> float:
    """How seldom a rank must ask the job's store, for all of them together to ask 500 times a second."""
    return world_size / 500
