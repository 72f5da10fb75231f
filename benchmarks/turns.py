"""Training processes that take turns on the device, so that a change in the machine's load hits all alike."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from statistics import median

import torch

type Training = Callable[[Callable[[], None]], object]  # trains, and calls its argument before each step


@dataclass(frozen=True)
class Turn:
    step_seconds: float  # the median
    peak_bytes: int  # of the GPU's tensors, or else resident in the process


def _serve(training: Training, connection: Connection) -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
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
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        torch.cuda.empty_cache()  # makes room for the next contender
        connection.send(Turn(seconds, torch.cuda.max_memory_allocated() if on_gpu else resident))
        try:
            untimed, timed = connection.recv()
        except EOFError:  # there are no more turns
            sys.exit()
        starts = [time.perf_counter()]

    training(before_step)


class Contender:
    """A process of its own, so that its peak memory is its own. Between turns it waits."""

    def __init__(self, training: Training) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(training, theirs))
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
