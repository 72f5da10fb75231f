"""When one rank fails, all end promptly, and each says which rank failed first and why."""

import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.runtime.rank_tree import store_poll_seconds
from pretrain_engine.runtime.ranks import Ranks, Shared, abandon_the_groups, own_connection

_POLL_SECONDS = 2
_GRACE_SECONDS = 5  # for a rank to fail by itself, or for torchrun to end it

_runs = itertools.count()


@contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    if ranks.world_size == 1:
        yield
        return
    key = f"pretrain_engine/failure/{next(_runs)}"
    store: Any = dist.distributed_c10d._get_default_store()
    done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(own_connection(), key, ranks, done), daemon=True)
    watcher.start()
    try:
        yield
    except Shared:
        raise
    except BaseException as error:
        if dist.get_backend() == "nccl":
            abandon_the_groups()
        mine = first = f"Rank {ranks.rank} failed: {type(error).__name__}: {error}"
        with suppress(dist.DistError):
            first = store.compare_set(key, "", mine).decode()
        if first != mine:
            if isinstance(error, ConfigError) or not isinstance(error, Exception):
                raise
            raise RuntimeError(first) from None  # this rank's own error is a lost connection, or the same
        announce(mine)
        get_error_handler().record_exception(error)  # torchrun's closing report quotes it
        raise
    finally:
        done.set()
        watcher.join(_POLL_SECONDS)


def _watch(store: dist.Store, key: str, ranks: Ranks, done: threading.Event) -> None:
    cause = None
    while cause is None and not done.wait(max(_POLL_SECONDS, store_poll_seconds(ranks.world_size))):
        try:
            cause = store.get(key).decode() if store.check([key]) else None
        except dist.DistError:
            cause = "The process that coordinates the job is gone"
    if not done.wait(_GRACE_SECONDS):
        # The main thread waits in a collective for a rank that will never come, and cannot be woken.
        announce(f"Rank {ranks.rank} stops. {cause}")
        os._exit(1)


def announce(text: str) -> None:
    print(f"\n{'=' * 80}\n{text}\n{'=' * 80}\n", file=sys.stderr, flush=True)
