"""What a row of the table says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS, REQUIRED, Settings


class Effect(Enum):
    MODEL = "the model"  # the function that the weights compute
    TRAINING = "the training"
    LAYOUT = "the layout"
    SPEED = "speed or memory"  # and the rounding
    RUN = "files, logs or stopping"
    PROVIDER = "what your provider makes of it"
    NONE = "nothing"


class Reach(Enum):
    """Beyond it, a flag is refused."""

    ALWAYS = "Passed to Megatron"
    TE = 'Passed with `transformer_impl="transformer_engine"`'
    OWN_MODEL = "Passed when you bring the model provider, which reads them"
    OWN_DATA = "Passed when you bring the dataset provider, which reads them"


def default_of(name: str) -> Any:
    if name not in KEYWORDS:
        return megatron_flags()[name].default
    return None if KEYWORDS[name].default is REQUIRED else KEYWORDS[name].default


class Values:
    """A run's keywords and flags as attributes, each with its default. Also `processes` and `is_gpu`, if known."""

    def __init__(self, given: Settings | Mapping[str, Any], processes: int | None = None, is_gpu: bool | None = None):
        self._given = given
        self.processes = processes
        self.is_gpu = is_gpu

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._given, Mapping):
            return self._given[name] if name in self._given else default_of(name)
        if name in ("own_model", "own_data"):
            return getattr(self._given, name)
        return self._given.value(name)


@dataclass(frozen=True)
class Condition:
    words: str  # that follow "without"
    holds: Callable[[Any], object]  # of `Values`
    example: Mapping[str, Any] = field(default_factory=dict)  # keywords under which it holds, perhaps with `processes`
    is_required: bool = False  # each stage with the keyword needs it, and an inherited keyword is dropped without it
    varies: bool = False  # between starts of one script, as the layout does. A keyword that lacks it is not refused


@dataclass(frozen=True)
class Row:
    effect: Effect
    values: tuple[Any, ...] = ()  # to try. None are given where they would have to name files
    when: tuple[Condition, ...] = ()  # it acts only if all of them hold
    beside: Mapping[str, Any] = field(default_factory=dict)  # further keywords that a trial of those values needs
    reach: Reach = Reach.ALWAYS
    range: Any = None  # of a flag: a type of `value_types`
    follows_layout: bool = False  # with it, another layout draws other random numbers, or takes other statistics
    instead: str = ""  # for `Effect.NONE`: why. Its `when` is where it restates what holds anyway

    def unmet(self, values: Values) -> list[Condition]:
        return [condition for condition in self.when if not condition.holds(values)]

    def example(self) -> dict[str, Any]:
        """Keywords beside which its values act."""
        return {name: value for each in self.when for name, value in each.example.items()} | dict(self.beside)


def _maker(effect: Effect) -> Callable[..., Row]:
    def make(*values: Any, when: Condition | tuple[Condition, ...] = (), **further: Any) -> Row:
        return Row(effect, values, when if isinstance(when, tuple) else (when,), **further)

    return make


model = _maker(Effect.MODEL)
training = _maker(Effect.TRAINING)
layout = _maker(Effect.LAYOUT)
speed = _maker(Effect.SPEED)
run = _maker(Effect.RUN)
provider = _maker(Effect.PROVIDER)
nothing = _maker(Effect.NONE)
