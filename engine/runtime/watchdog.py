"""Ends a job that has stalled, with every rank's stack, so that torchrun or a scheduler can restart it."""

import faulthandler
import itertools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from pretrain_engine.runtime.failures import announce
from pretrain_engine.runtime.rank_tree import store_poll_seconds
from pretrain_engine.runtime.ranks import Ranks, own_connection

_STDERR = 2
_runs = itertools.count()


class Heartbeat:
    """When this rank last made progress."""

    def __init__(self) -> None:
        self.beat()

    def beat(self) -> None:
        self._last = time.monotonic()

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._last


class Watchdog:
    """Watches while it is entered. `on_stall` gets the cause and its length in seconds, on the watchdog's thread."""

    def __init__(
        self, minutes: float, heartbeat: Heartbeat, ranks: Ranks, folder: Path, on_stall: Callable[[str, float], None]
    ) -> None:
        self.seconds = minutes * 60
        self._heartbeat = heartbeat
        self._ranks = ranks
        self._folder = folder
        self._on_stall = on_stall
        self._poll = min(2.0, self.seconds / 4)
        self._allowed = self.seconds
        self._doing = "starting"
        self._key = f"pretrain_engine/stall/{next(_runs)}"
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        if self.seconds:
            self._store = own_connection()
            self._heartbeat.beat()
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.seconds:
            self._done.set()
            self._thread.join(self._poll * 3)  # it may be waiting for a store that is gone
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def during(self, doing: str, seconds: float = 0) -> Iterator[None]:
        """Names what the rank is doing, and may allow it longer than usual between two beats."""
        before = self._allowed, self._doing
        self._heartbeat.beat()
        self._allowed = max(seconds, self.seconds)
        self._doing = doing
        try:
            yield
        finally:
            self._heartbeat.beat()
            self._allowed, self._doing = before

    def _watch(self) -> None:
        cause = None
        polls_a_question = math.ceil(store_poll_seconds(self._ranks.world_size) / self._poll)
        asks_the_store = itertools.cycle([True] + [False] * (polls_a_question - 1))
        while cause is None:
            # Code that hangs while it holds the interpreter's lock stops this thread too. This timer is in C.
            faulthandler.dump_traceback_later(self._allowed + 2 * self._poll, exit=True, file=_STDERR)
            if self._done.wait(self._poll):
                return
            allowed = self._allowed
            doing = self._doing
            quiet = self._heartbeat.quiet_seconds
            if quiet > allowed:
                cause = f"The job has stalled: rank {self._ranks.rank} made no progress for {quiet:.0f} s in {doing}."
            with suppress(dist.DistError):
                if cause:
                    self._store.compare_set(self._key, "", cause)
                elif next(asks_the_store) and self._store.check([self._key]):
                    cause = self._store.get(self._key).decode()
        self._end(cause)

    def _end(self, cause: str) -> None:
        rank = self._ranks.rank
        faulthandler.dump_traceback_later(10 + 2 * self._poll, exit=True, file=_STDERR)  # the disk may hang as well
        text = f"{cause} Rank {rank} is here:\n{_stacks()}"
        announce(f"{text}\nIf the job was only slow, raise watchdog_minutes.")
        with suppress(OSError), (self._folder / f"stalled_rank{rank}.txt").open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")
        with suppress(Exception):
            self._on_stall(cause, self._heartbeat.quiet_seconds)
        time.sleep(2 * self._poll)  # for the others to show where they are, before they see this rank go
        os._exit(1)


def _stacks() -> str:
    frames = sys._current_frames()
    return "\n".join(
        f"{thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threading.enumerate()
        if thread is not threading.current_thread() and thread.ident is not None and thread.ident in frames
    )
