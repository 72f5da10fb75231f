"""The job's processes: joining them, and making them agree."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from pretrain_engine.config.errors import ConfigError, Problem, TrainingError, collect_into
from pretrain_engine.runtime.attempts import of_this_attempt
from pretrain_engine.runtime.device import Device

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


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
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def from_rank[T](self, source: int, value: T) -> T:
        values = [value]
        dist.broadcast_object_list(values, src=source, group=self.group)
        return values[0]

    def any_has(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank raises it. Cheap enough for every step."""
        raised = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(raised, op=dist.ReduceOp.MAX, group=self.group)
        return list(map(bool, raised.tolist()))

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
        finders: dict[Problem, list[int]] = {}
        for rank, theirs in enumerate(self.gather(problems)):
            for problem in dict.fromkeys(theirs):
                finders.setdefault(problem, []).append(rank)
        shared = []
        for problem, ranks in finders.items():
            is_everywhere = len(ranks) == self.world_size
            shared.append(problem if is_everywhere else problem.at(f"On rank {ranks[0]}"))
        if shared:
            raise SharedConfigError(*shared)


def join(device: Device, backend: str | None, timeout_minutes: int) -> Ranks:
    """Starts the default process group, or takes the one that is there.

    It outlives the run, because making it a second time under torchrun hangs.
    """
    if not dist.is_initialized():
        backend = (backend or "nccl") if device.is_gpu else "gloo"
        timeout = timedelta(minutes=timeout_minutes)
        if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        else:
            _check_launch_variables()
            store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
            store.set_timeout(timeout)
            store = of_this_attempt(store, rank, world_size)
            dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
        atexit.register(leave)
    return Ranks(dist.get_rank(), dist.get_world_size(), _host_group(dist.group.WORLD, timeout_minutes, "main"))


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
    return dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes))


def own_connection() -> Any:
    """To the job's store, for a thread: the main one may block on the shared connection."""
    store: Any = dist.distributed_c10d._get_default_store()
    return store.clone()


def leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
