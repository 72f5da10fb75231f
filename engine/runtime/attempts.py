"""Keeps a restarted job from reading what its earlier attempts left in torchrun's store.

The store outlives the workers, and torch does not tell attempts apart. A rank that is quicker than
its peer then reads a dead process's address, and the restart fails. torchrun's restart count cannot
serve: each node has its own, and a node that only follows another's restart does not count it.
"""

import time
import uuid
from typing import Any

import torch.distributed as dist

from pretrain_engine.runtime.rank_tree import node_of

_POLL_SECONDS = 0.02


def of_this_attempt(store: Any, rank: int, world_size: int) -> dist.Store:
    """The store under a prefix that rank 0 makes up, and each rank hands on under its children's own new names."""
    talk = dist.PrefixStore("pretrain_engine/attempts", store)
    name = uuid.uuid4().hex
    if rank > 0:
        talk.set(f"hello/{rank}", name)
        name = talk.get(f"answer/{name}").decode()
        talk.set(f"{name}/{rank}", "")

    deadline = time.monotonic() + store.timeout.total_seconds()
    waiting = [subtree.start for subtree in node_of(rank, world_size).subtrees]
    while waiting:
        for other in waiting:  # a dead process's hello gets an answer too, which nobody confirms
            talk.set(f"answer/{talk.get(f'hello/{other}').decode()}", name)
        time.sleep(_POLL_SECONDS)
        waiting = [other for other in waiting if not talk.check([f"{name}/{other}"])]
        if waiting and time.monotonic() > deadline:
            raise dist.DistStoreError(f"Rank {waiting[0]} has not joined the job. Check that its node is running.")
    return dist.PrefixStore(name, store)
