"""Calls the user's reward function, and turns rewards into advantages."""

import asyncio
import inspect
import math
import reprlib
import statistics
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

from pretrain_engine.config.errors import TrainingError

_AT_ONCE = 64  # calls of an async function
_EPSILON = 1e-6


@dataclass(frozen=True)
class Sample:
    """What a reward function gets."""

    prompt: str  # as the model saw it: `messages` are rendered
    response: str  # without special tokens
    label: Any  # None where the row has none
    row: Mapping[str, Any]  # whole, with any further keys
    truncated: bool  # cut off at rollout_max_response_len
    weights_version: int  # the optimizer steps that the weights which made it had taken


def advantages(rewards: list[float]) -> list[float]:
    """Of one group. The arithmetic is exact, so equal rewards give zeros."""
    mean = statistics.mean(rewards)
    deviation = statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


class Rewards:
    """A plain function runs on the main thread, where it may use signals. An async one keeps one loop for the run."""

    def __init__(self, function: Callable[[Sample], Any]) -> None:
        self._function = function
        self._loop: asyncio.AbstractEventLoop | None = None

    def of(self, samples: list[Sample], places: list[str], raise_if_stop_requested: Callable[[], None]) -> list[float]:
        """Raises TrainingError, with the place of the row at fault."""
        values: list[Any] = []
        try:
            for sample, place in zip(samples, places, strict=True):
                raise_if_stop_requested()
                try:
                    value = self._function(sample)
                except (Exception, SystemExit, KeyboardInterrupt) as error:  # it may run a model's code, or hang
                    raise _raised(error, sample, place) from error
                values.append(value if inspect.isawaitable(value) else _number(value, sample, place))
        except TrainingError:
            for value in filter(inspect.iscoroutine, values):
                value.close()
            raise
        if not any(map(inspect.isawaitable, values)):
            return values
        outcome = asyncio.run_coroutine_threadsafe(_awaited(values, samples, places), self._running_loop())
        try:
            while not wait([outcome], 0.5).done:
                raise_if_stop_requested()
            return outcome.result()
        finally:
            outcome.cancel()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        """On a thread of its own, since a notebook's is busy. A reward that hangs there cannot hold up the exit."""

        def serve(loop: asyncio.AbstractEventLoop) -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:  # which ends the tasks that are left
                runner.get_loop().run_forever()

        if not self._loop:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=serve, args=(self._loop,), name="rewards", daemon=True).start()
        return self._loop

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._loop.stop)


async def _awaited(values: list[Any], samples: list[Sample], places: list[str]) -> list[float]:
    free = asyncio.Semaphore(_AT_ONCE)

    async def settled(value: Awaitable[Any] | float, sample: Sample, place: str) -> float:
        try:
            async with free:
                result = await value if inspect.isawaitable(value) else value
        except (Exception, SystemExit) as error:
            raise _raised(error, sample, place) from error
        return _number(result, sample, place)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(settled(*each)) for each in zip(values, samples, places, strict=True)]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]


def _on(sample: Sample, place: str) -> str:
    short = reprlib.Repr(maxstring=200)
    return f"for {place}, with the prompt {short.repr(sample.prompt)} and the response {short.repr(sample.response)}"


def _raised(error: BaseException, sample: Sample, place: str) -> TrainingError:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    where = ""
    if frames:
        where = f" (at {frames[-1].filename}, line {frames[-1].lineno})"
    return TrainingError(f"reward_fn raised {type(error).__name__}: {error}{where} {_on(sample, place)}. Mend it.")


def _number(value: Any, sample: Sample, place: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise TrainingError(f"reward_fn returned {reprlib.repr(value)} {_on(sample, place)}. Return a finite number.")
    return number
