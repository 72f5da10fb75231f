"""Calls the run's callbacks, and carries their state to and from checkpoints."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pretrain_engine.callbacks.base import Callback, Run, overrides
from pretrain_engine.callbacks.garbage import ManualCollection
from pretrain_engine.callbacks.norms import Norms
from pretrain_engine.callbacks.profiler import Profiler
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.loader import seeded_on_device
from pretrain_engine.data.order import keyed_number
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.report import Report
from pretrain_engine.training.stopping import Stops


def built_in_callbacks(s: Settings, ranks: Ranks, stack: ExitStack) -> Iterator[Callback]:
    if s.log_params_norm:
        yield Norms(s.log_interval, ranks)
    if s.flags.get("manual_gc"):
        interval = s.flags.get("manual_gc_interval", 0)
        collection = ManualCollection(interval, after_validation=s.flags.get("manual_gc_eval", True))
        stack.callback(collection.close)
        yield collection
    if s.profile and ranks.rank in s.profiled_ranks:
        profiler = Profiler(s.profile_step_start, s.profile_step_end)
        stack.callback(profiler.close)
        yield profiler


def state_problems(callbacks: list[Callback]) -> Iterator[Problem]:
    for callback in callbacks:
        error = _state_of(callback)
        if isinstance(error, Exception):
            yield _not_json(callback, error)


def _state_of(callback: Callback) -> Any:
    """A copy that later steps cannot change, or the reason why JSON cannot hold it."""
    state = callback.state_dict()
    try:
        return json.loads(json.dumps(state))
    except (TypeError, ValueError) as error:
        return error


def _not_json(callback: Callback, error: Exception) -> Problem:
    name = type(callback).__name__
    return Problem(f"{name}.state_dict() cannot be saved ({error}).", "Return only numbers, text, lists and dicts.")


class Hooks:
    def __init__(
        self, callbacks: list[Callback], s: Settings, ranks: Ranks, trainer: Trainer, report: Report, stops: Stops
    ) -> None:
        self._callbacks = callbacks
        self._seed = s.seed
        self._trainer = trainer
        self._report = report
        seen: Counter[str] = Counter()
        self._with_state = {}
        for callback in (each for each in callbacks if overrides(each, "state_dict")):
            name = type(callback).__name__
            seen[name] += 1
            self._with_state[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        self._run = Run(
            iteration=0,
            rank=ranks.rank,
            world_size=ranks.world_size,
            keywords=MappingProxyType(s.as_keywords()),
            log_dir=Path(str(s.tensorboard_dir)),
            models=trainer.models,
            optimizer=trainer.optimizer,
            _record=report.record,
            _stop=stops.ask,
        )
        hooks = ("on_step_end", "on_checkpoint_saved", "on_train_end")  # before the others, the weights are whole
        self._gathers = {
            hook: any(ranks.gather(any(each.reads_weights and overrides(each, hook) for each in callbacks)))
            for hook in hooks
        }

    def call(self, hook: str, iteration: int, *arguments: Any) -> None:
        if self._gathers.get(hook):
            self._trainer.gather_weights()
        listeners = [each for each in self._callbacks if overrides(each, hook)]
        if not listeners:
            return
        self._run.iteration = iteration
        with seeded_on_device(keyed_number(self._seed, hook, iteration)):  # the training's random numbers stay put
            for callback in listeners:
                getattr(callback, hook)(
                    self._run, *(dict(each) if isinstance(each, dict) else each for each in arguments)
                )

    def states(self) -> dict[str, Any]:
        states = {name: _state_of(callback) for name, callback in self._with_state.items()}
        for name in [name for name, state in states.items() if isinstance(state, Exception)]:
            problem = _not_json(self._with_state[name], states.pop(name))
            self._report.log(f"Warning: {problem} The checkpoint is saved without it.")
        return states

    def load_states(self, states: dict[str, Any]) -> None:
        for name, callback in self._with_state.items():
            if name in states:
                callback.load_state_dict(states[name])
            else:
                self._report.log(f"The checkpoint has no state for the callback {name}, which starts fresh.")
        for name in sorted(states.keys() - self._with_state.keys()):
            self._report.log(f"The checkpoint has state for the callback {name}, which this run does not have.")
