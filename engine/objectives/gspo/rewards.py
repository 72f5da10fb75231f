"""Calls the user's reward function, and turns rewards into advantages."""

import asyncio
import inspect
import math
import reprlib
import statistics
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from pretrain_engine.config.errors import Problem, TrainingError
from pretrain_engine.runtime.signals import interrupted_when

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
    reasoning: str = ""  # of `response`: what stands before </think>, or its kin in other formats
    content: str = ""  # the rest. It is empty if the response was cut off while it reasoned

    @property
    def metadata(self) -> Any:
        """The row's, as slime has it."""
        return self.row.get("metadata") or {}


@dataclass(frozen=True)
class Reward:
    total: float
    parts: dict[str, float]


def signature_problems(function: Callable[..., Any]) -> Iterator[Problem]:
    if not _takes(function, 1) and not _takes(function, 2):
        cause = f"reward_fn has the parameters {inspect.signature(function)}, and is called with a sample."
        yield Problem(cause, "Use (sample), or slime's (args, sample, **kwargs).", keywords=["reward_fn"])


def _takes(function: Callable[..., Any], count: int) -> bool:
    """verl's (solution_str, ground_truth) would also take two."""
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*range(count))
    except ValueError:  # a built-in one does not tell
        return count == 1
    except TypeError:
        return False
    return count == 1 or next(iter(bound.arguments)).strip("_") in ("args", "") or "sample" in list(bound.arguments)[-1]


def advantages(rewards: list[float]) -> list[float]:
    """Of one group. The arithmetic is exact, so equal rewards give zeros."""
    mean = statistics.mean(rewards)
    deviation = statistics.stdev(rewards)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


class Rewards:
    """A plain function runs on the main thread, where it may use signals. An async one keeps one loop for the run."""

    def __init__(self, function: Callable[..., Any], args: Any) -> None:
        """`args` are for a function in slime's form."""
        self._function = function if _takes(function, 1) else partial(function, args)
        self._loop: asyncio.AbstractEventLoop | None = None

    def of(self, samples: list[Sample], places: list[str], raise_if_stop_requested: Callable[[], None]) -> list[Reward]:
        """Raises TrainingError, with the place of the row at fault."""
        values: list[Any] = []
        try:
            with interrupted_when(raise_if_stop_requested):  # it may hang
                for sample, place in zip(samples, places, strict=True):
                    raise_if_stop_requested()
                    try:
                        value = self._function(sample)
                    except (Exception, SystemExit, KeyboardInterrupt) as error:  # it may run a model's code
                        raise _raised(error, sample, place) from error
                    values.append(value if inspect.isawaitable(value) else _reward(value, sample, place))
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


async def _awaited(values: list[Any], samples: list[Sample], places: list[str]) -> list[Reward]:
    free = asyncio.Semaphore(_AT_ONCE)

    async def settled(value: Awaitable[Any] | Reward, sample: Sample, place: str) -> Reward:
        if isinstance(value, Reward):
            return value
        try:
            async with free:
                result = await value
        except (Exception, SystemExit) as error:
            raise _raised(error, sample, place) from error
        return _reward(result, sample, place)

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


def _reward(value: Any, sample: Sample, place: str) -> Reward:
    """A dict's total is its `reward`, or verl's `score`, or else the sum of its parts."""
    if not (isinstance(value, Mapping) and value):
        return Reward(_number(value, sample, place), {})
    total = next((name for name in ("reward", "score") if name in value), None)
    if total is None:
        parts = {str(name): _number(part, sample, place) for name, part in value.items()}
        return Reward(sum(parts.values()), parts)
    numbers = {str(name): float(part) for name, part in value.items() if name != total and isinstance(part, Real)}
    return Reward(_number(value[total], sample, place), numbers)


def _number(value: Any, sample: Sample, place: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not math.isfinite(number):
        raise TrainingError(f"reward_fn returned {reprlib.repr(value)} {_on(sample, place)}. Return a finite number.")
    return number
