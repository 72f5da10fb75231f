"""Training processes that take turns on the device, so that a change in the machine's load hits all alike."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import torch

type Training = Callable[[Callable[[], None]], object]  # trains, and calls its argument before each step


@dataclass(frozen=True)
class Turn:
    step_seconds: float  # the median
    peak_bytes: int  # of the GPU's tensors, or else resident in the process beyond its imports


def resident(kind: str, process: int | str = "self") -> int:
    """Bytes: `VmRSS` now, or `VmHWM` at the most."""
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition(f"{kind}:")[2].split(maxsplit=1)[0])


def _serve(training: Training, imports: str, connection: Connection) -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    import_module(imports)
    bare = resident("VmRSS")
    on_gpu = torch.cuda.is_available()
    starts: list[float] = []
    untimed, timed = connection.recv()

    def before_step() -> None:
        nonlocal starts, untimed, timed
        if on_gpu:
            torch.cuda.synchronize()
        starts.append(time.perf_counter())
        if len(starts) <= untimed + timed:
            return
        seconds = median(starts[step + 1] - starts[step] for step in range(untimed, untimed + timed))
        torch.cuda.empty_cache()  # makes room for the next contender
        connection.send(Turn(seconds, torch.cuda.max_memory_allocated() if on_gpu else resident("VmHWM") - bare))
        try:
            untimed, timed = connection.recv()
        except EOFError:  # there are no more turns
            sys.exit()
        starts = [time.perf_counter()]

    training(before_step)


class Contender:
    """A process of its own, so that its peak memory is its own. Between turns it waits."""

    def __init__(self, training: Training, imports: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(training, imports, theirs))
        self._process.start()
        theirs.close()

    def take_turn(self, untimed: int, timed: int) -> Turn | None:
        """None if the process has failed."""
        try:
            self._connection.send((untimed, timed))
            turn: Turn = self._connection.recv()
        except (EOFError, ConnectionError):
            return None
        return turn

    def close(self) -> None:
        self._connection.close()
        self._process.join(15)
        self._process.kill()
        self._process.join()
