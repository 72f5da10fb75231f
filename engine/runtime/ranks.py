"""The job's processes: joining them, and making them agree."""

import atexit
import gc
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any
from unittest.mock import patch

import torch.distributed as dist

from pretrain_engine.config.errors import ConfigError, Problem, TrainingError, collect_into
from pretrain_engine.runtime import loopback
from pretrain_engine.runtime.attempts import of_this_attempt
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.rank_tree import node_of

MOST_RANKS_FULLY_CONNECTED = 512
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_abandoned: list[Callable[[], None]] = []  # after a failure under NCCL: what is to be done once the groups are gone


class Shared(Exception):
    """Raised on every rank at the same point, so the processes stay usable."""


class SharedConfigError(ConfigError, Shared): ...


class SharedTrainingError(TrainingError, Shared): ...


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    group: Any  # gloo, so that small Python values never pass through the GPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank. Its cost grows with the job, so prefer `merged`."""
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_rank[T](self, source: int, value: T) -> T:
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=source, group=self.group)
        return values[0]

    def any_has(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank raises it. Cheap enough for every step."""
        return self.merged(list(map(bool, flags)), lambda ours, theirs: list(map(operator.or_, ours, theirs)))

    def first[T](self, value: T | None) -> T | None:
        """That of the lowest rank that has one."""
        return self.merged(value, lambda earlier, later: later if earlier is None else earlier)

    def union[T](self, values: Iterable[T]) -> set[T]:
        return self.merged(set(values), operator.or_)

    def merged[T](self, value: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' values as one, on every rank. `merge` gets those of lower ranks first."""
        return self.from_rank(0, self.merged_on_the_first(value, merge))

    def merged_on_the_first[T](self, value: T, merge: Callable[[T, T], T]) -> T:
        """Any other rank gets only a part."""
        node = node_of(self.rank, self.world_size)
        for subtree in node.subtrees:
            value = merge(value, self._received(subtree.start))
        if node.parent is not None:
            self._send(value, node.parent)
        return value

    def dealt[T](self, items: Sequence[T]) -> list[T]:
        """This rank's share of the first rank's items."""
        node = node_of(self.rank, self.world_size)
        if node.parent is None:
            shares = [list(items[rank :: self.world_size]) for rank in range(min(len(items), self.world_size))]
        else:
            shares = self._received(node.parent)
        for subtree in node.subtrees:
            self._send(shares[subtree.start - self.rank : subtree.stop - self.rank], subtree.start)
        return shares[0] if shares else []

    def _send(self, value: Any, rank: int) -> None:
        dist.send_object_list([value], rank, self.group)

    def _received(self, rank: int) -> Any:
        values = [None]
        dist.recv_object_list(values, rank, self.group)
        return values[0]

    def for_thread(self, timeout_minutes: int) -> "Ranks":
        """The same ranks on a group of their own, for the one thread that works beside the main one."""
        return Ranks(self.rank, self.world_size, _host_group(dist.group.WORLD, timeout_minutes, "thread"))

    def barrier(self) -> None:
        dist.barrier(group=self.group)

    @contextmanager
    def checked_together(self) -> Iterator[list[Problem]]:
        """Every rank raises the problems that any rank adds to the list, or raises, in the block."""
        problems: list[Problem] = []
        with collect_into(problems):
            yield problems
        shared = []
        for problem, (rank, count) in self.finders(problems).items():
            shared.append(problem if count == self.world_size else problem.at(f"On rank {rank}"))
        if shared:
            raise SharedConfigError(*shared)

    def finders[T](self, findings: Iterable[T]) -> dict[T, tuple[int, int]]:
        """For each thing that any rank has found: the lowest such rank, and their number."""
        return self.merged(dict.fromkeys(findings, (self.rank, 1)), _merged_finders)


def _merged_finders[T](earlier: dict[T, tuple[int, int]], later: dict[T, tuple[int, int]]) -> dict[T, tuple[int, int]]:
    merged = dict(earlier)
    for finding, (rank, count) in later.items():
        first, so_far = merged.get(finding, (rank, 0))
        merged[finding] = first, so_far + count
    return merged


def join(device: Device, backend: str | None, timeout_minutes: int) -> Ranks:
    """Starts the default process group, or takes the one that is there.

    It outlives the run, because making it a second time under torchrun hangs.
    """
    if _abandoned:
        _replace_the_groups(timedelta(minutes=timeout_minutes))
    if not dist.is_initialized():
        backend = (backend or "nccl") if device.is_gpu else "gloo"
        timeout = timedelta(minutes=timeout_minutes)
        if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        else:
            _check_launch_variables()
            store, rank, world_size = _rendezvous(timeout)
            store.set_timeout(timeout)
            store = of_this_attempt(store, rank, world_size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(leave)
    return Ranks(dist.get_rank(), dist.get_world_size(), _host_group(dist.group.WORLD, timeout_minutes, "main"))


def abandon_the_groups(then: Callable[[], None] = lambda: None) -> None:
    """After a failure under NCCL, whose collectives may never finish. The exit then does not wait for them.

    If the processes all live on and start another run, that one begins with new groups, and first calls `then`.
    """
    atexit.unregister(leave)
    _abandoned.append(then)


def _replace_the_groups(timeout: timedelta) -> None:
    """The store is kept, and the new groups meet under a new prefix in it."""
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        backend = dist.distributed_c10d.get_backend()
        rank = dist.get_rank()
        world_size = dist.get_world_size()
        _host_group.cache_clear()
        dist.distributed_c10d._abort_process_group()  # which, unlike destroying, waits for no other rank
        store = of_this_attempt(store, rank, world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(leave)
    while _abandoned:
        _abandoned.pop()()
    gc.collect()  # the new run needs the failed one's memory


def _rendezvous(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """The job's store, this rank and the number of ranks. Unless torchrun hosts the store, rank 0 does."""
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_torchruns or not loopback.is_one_machine():
        return next(dist.rendezvous("env://", timeout=timeout))
    rank = int(os.environ["RANK"])
    port = int(os.environ["MASTER_PORT"])
    if rank == 0:
        try:
            store = loopback.host_store(port, timeout)
        except OSError as error:
            cause = f"MASTER_PORT={port} cannot be listened on ({os.strerror(error.errno or 0)})."
            raise ConfigError(Problem(cause, "Choose another port.")) from None
    else:
        store = dist.TCPStore(loopback.ADDRESS, port, timeout=timeout)
    return store, rank, int(os.environ["WORLD_SIZE"])


def _check_launch_variables() -> None:
    fix = f"Start the job with torchrun, or set all of {', '.join(_LAUNCH_VARIABLES)}."
    missing = [name for name in _LAUNCH_VARIABLES if not os.environ.get(name)]
    if missing:
        raise ConfigError(Problem(f"This process is one of several, but {', '.join(missing)} is not set.", fix))
    rank = os.environ["RANK"]
    world_size = os.environ["WORLD_SIZE"]
    if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
        raise ConfigError(Problem(f"RANK={rank} does not fit WORLD_SIZE={world_size}.", "Number the ranks from 0."))


@cache
def _host_group(_world: Any, timeout_minutes: int, _user: str) -> Any:
    """By default gloo connects each rank to every other at once, and a large job has too few sockets for that."""
    is_large = dist.get_world_size() > MOST_RANKS_FULLY_CONNECTED
    with patch.dict(os.environ, {"TORCH_GLOO_LAZY_INIT": "1"}) if is_large else nullcontext():
        return dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))


def own_connection() -> Any:
    """To the job's store, for a thread: the main one may block on the shared connection."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
