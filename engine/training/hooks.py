"""Calls the run's callbacks, and carries their state to and from checkpoints."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pretrain_engine.callbacks.base import Callback, Run, overrides
from pretrain_engine.callbacks.garbage import ManualCollection
from pretrain_engine.callbacks.norms import Norms
from pretrain_engine.callbacks.profiler import Profiler
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.variables import state_with_references, state_with_values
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


def _is_among(callback: Callback, callbacks: list[Callback]) -> bool:
    return any(callback is each for each in callbacks)  # a user's class may define `==`


def _not_json(callback: Callback, error: Exception) -> Problem:
    name = type(callback).__name__
    return Problem(f"{name}.state_dict() cannot be saved ({error}).", "Return only numbers, text, lists and dicts.")


@dataclass
class LastingCallbacks:
    """The user's, and what they keep of the run from one start-up to the next."""

    callbacks: list[Callback]
    run: Run | None = None  # one object throughout, since a callback may hold on to it
    started: list[Callback] = field(default_factory=list)  # those that have had `on_train_start`, and need no other
    first_states: dict[str, Any] = field(default_factory=dict)  # for a rollback to the run's start


class Hooks:
    def __init__(
        self,
        built_in: list[Callback],
        lasting: LastingCallbacks,
        s: Settings,
        ranks: Ranks,
        trainer: Trainer,
        report: Report,
        stops: Stops,
    ) -> None:
        callbacks = self._callbacks = [*built_in, *lasting.callbacks]
        self._lasting = lasting
        self._restarting = list(built_in)  # those that end and start with each model
        self._seed = s.seed
        self._trainer = trainer
        self._report = report
        seen: Counter[str] = Counter()
        self._with_state = {}
        for callback in (each for each in callbacks if overrides(each, "state_dict")):
            name = type(callback).__name__
            seen[name] += 1
            self._with_state[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback
        run = Run(
            iteration=0,
            rank=ranks.rank,
            world_size=ranks.world_size,
            keywords=MappingProxyType(s.as_keywords()),
            log_dir=Path(str(s.tensorboard_dir)),
            _models=trainer.models,
            _optimizer=trainer.optimizer,
            _record=report.record,
            _stop=stops.ask,
        )
        self._run = lasting.run = lasting.run or run
        vars(self._run).update(vars(run))
        hooks = ("on_step_end", "on_checkpoint_saved", "on_train_end")  # before the others, the weights are whole
        reads_weights = [any(each.reads_weights and overrides(each, hook) for each in callbacks) for hook in hooks]
        self._gathers = dict(zip(hooks, ranks.any_has(reads_weights), strict=True))

    def start(self, iteration: int) -> None:
        with seeded_on_device(keyed_number(self._seed, "on_train_start", iteration)):
            self._run.iteration = iteration
            for callback in self._callbacks:
                if _is_among(callback, self._lasting.started):
                    continue
                self._run._has_lent_the_model = False
                callback.on_train_start(self._run)
                if not _is_among(callback, self._restarting):
                    (self._restarting if self._run._has_lent_the_model else self._lasting.started).append(callback)

    def let_go_of_the_model(self, iteration: int) -> None:
        """Before the job builds it anew."""
        self.call("on_train_end", iteration, among=self._restarting)
        self._run._models = []
        self._run._optimizer = None

    def call(self, hook: str, iteration: int, *arguments: Any, among: list[Callback] | None = None) -> None:
        if self._gathers.get(hook):
            self._trainer.gather_weights()
        listeners = [each for each in (self._callbacks if among is None else among) if overrides(each, hook)]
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
        return {name: state_with_references(state) for name, state in states.items()}

    def load_states(self, states: dict[str, Any]) -> None:
        for name, callback in self._with_state.items():
            if name in states:
                callback.load_state_dict(state_with_values(states[name]))
            else:
                self._report.log(f"The checkpoint has no state for the callback {name}, which starts fresh.")
        for name in sorted(states.keys() - self._with_state.keys()):
            self._report.log(f"The checkpoint has state for the callback {name}, which this run does not have.")
