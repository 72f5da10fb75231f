"""Training processes that take turns on the device, so that a change in the machine's load hits all alike."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    is_last: bool = False  # the process cannot give the GPU's memory back, and must end


def resident(kind: str, process: int | str = "self") -> int:
    """Bytes: `VmRSS` now, or `VmHWM` at the most."""
    return 1024 * int(Path(f"/proc/{process}/status").read_text().partition(f"{kind}:")[2].split(maxsplit=1)[0])


class _Clock:
    def __init__(self, imports: str) -> None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        import_module(imports)
        self._bare, self._on_gpu = resident("VmRSS"), torch.cuda.is_available()
        self.starts: list[float] = []

    def before_step(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        self.starts.append(time.perf_counter())

    def turn(self, untimed: int, timed: int) -> Turn:
        seconds = median(self.starts[step + 1] - self.starts[step] for step in range(untimed, untimed + timed))
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else resident("VmHWM") - self._bare
        gc.collect()
        torch.cuda.empty_cache()  # makes room for the next contender
        return Turn(seconds, peak, self._on_gpu and torch.cuda.memory_reserved() > 2**31)


def _asked(connection: Connection) -> tuple[int, int]:
    try:
        untimed, timed = connection.recv()
    except EOFError:  # there are no more turns
        sys.exit()
    return untimed, timed


def _serve_one_run(training: Training, imports: str, connection: Connection) -> None:
    clock, steps = _Clock(imports), _asked(connection)

    def before_step() -> None:
        nonlocal steps
        clock.before_step()
        if len(clock.starts) > sum(steps):
            connection.send(replace(clock.turn(*steps), is_last=False))
            steps = _asked(connection)
            clock.starts = [time.perf_counter()]

    training(before_step)


def _serve_a_run_each(training: Training, imports: str, connection: Connection) -> None:
    clock = _Clock(imports)
    while steps := _asked(connection):
        clock.starts = []
        training(clock.before_step)
        connection.send(clock.turn(*steps))


class Contender:
    """A process of its own, so that its peak memory is its own. Between turns it waits.

    With `starts_anew`, each turn is a whole run, so that no model is held in between.
    """

    def __init__(self, training: Training, imports: str, *, starts_anew: bool = False) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve_a_run_each if starts_anew else _serve_one_run, args=(training, imports, theirs)
        )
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
