"""From the user's keywords to `Settings`, or to one ConfigError that lists every mistake."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, cast

from pretrain_engine.config.checks import CHECKS, Check
from pretrain_engine.config.combinations import COMBINATION_CHECKS
from pretrain_engine.config.data_checks import missing_data
from pretrain_engine.config.defaults import dependent_defaults
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, one_of
from pretrain_engine.config.inheriting import inherited, may_come_from_a_checkpoint
from pretrain_engine.config.keywords import KEYWORDS, REQUIRED, Settings
from pretrain_engine.config.model_keywords import is_model_keyword
from pretrain_engine.config.presets import PRESETS
from pretrain_engine.config.run_checks import RUN_CHECKS
from pretrain_engine.config.speed_checks import SPEED_CHECKS, coarse_moments
from pretrain_engine.config.spelling import Given, read_keywords


class _Unusable(Exception):
    """A check asked for a keyword whose own mistake is already reported."""


class _Draft:
    """Stands in for `Settings` while some keywords may be missing or wrong."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> Any:
        raise _Unusable

    chunks = Settings.chunks
    cuda_graphs = Settings.cuda_graphs


class _OpenFlags(dict[str, Any]):
    """The same for flags, while a checkpoint may still add those of its model."""

    def __contains__(self, name: object) -> bool:
        if not (is_here := super().__contains__(name)) and may_come_from_a_checkpoint(str(name)):
            raise _Unusable
        return is_here

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __or__(self, other: Any) -> Any:
        return _OpenFlags({**self, **other})


class Request:
    """The user's keywords. Creating it makes every check that does not depend on what a checkpoint gives."""

    def __init__(
        self,
        keywords: Mapping[str, Any],
        *,
        own_model: bool = False,
        own_data: bool = False,
        checks: Sequence[Check] = (),
    ) -> None:
        self._checks = (*CHECKS, *RUN_CHECKS, *SPEED_CHECKS, *COMBINATION_CHECKS, *checks)
        self._given, self.own_model, self._own_data = read_keywords(keywords), own_model, own_data
        own = set(self._given.values)
        self._warnings = (*_fill_from_args_defaults(self._given), *_unsaved(self._given.values))
        self._last_resorts = self._given.values.keys() - own - {"preset"}  # from args_defaults
        self._given.problems += _unknown_preset(self._given)
        named = {*self._given.values, *self._given.unusable}
        self.inherits = bool(named & {"load", "pretrained_checkpoint"})
        self._fields(None if self.inherits else {})

    @property
    def given(self) -> dict[str, Any]:
        """Keywords that make the same request."""
        return {name: value for name, value in self._given.values.items() if name not in self._last_resorts}

    def value(self, name: str) -> Any:
        """Of a keyword that nothing but the user sets."""
        return self._given.values.get(name, KEYWORDS[name].default)

    def settings(self, of_checkpoint: Mapping[str, Any] | None = None) -> Settings:
        return Settings(**self._fields(of_checkpoint or {}))

    def problems_of(self, *checks: Check) -> list[Problem]:
        """What further checks find, as far as they can tell without the checkpoint."""
        draft, problems = cast(Settings, _Draft(self._fields(None if self.inherits else {}))), list[Problem]()
        for check in checks:
            _run(check, draft, problems)
        return problems

    def _fields(self, of_checkpoint: Mapping[str, Any] | None) -> dict[str, Any]:
        """`of_checkpoint` is None while it is not known."""
        given, unusable, problems = self._given.values, set(self._given.unusable), list(self._given.problems)
        is_open = of_checkpoint is None or "preset" in unusable
        taken = {} if is_open else inherited(self.given, of_checkpoint or {})
        has_a_model = is_open or "num_layers" in (of_checkpoint or {}) or "preset" in given
        lost = sorted(name for name in self._last_resorts if name in taken or (has_a_model and is_model_keyword(name)))
        given = {name: value for name, value in given.items() if name not in lost}
        warnings = [f"args_defaults' {name} is not used: the checkpoint or the preset comes first." for name in lost]
        usual = {name: field.default for name, field in KEYWORDS.items() if field.default is not REQUIRED}
        values = usual | dependent_defaults(taken | given, self._own_data) | taken | given
        if values["lr_decay_iters"] is None:
            values["lr_decay_iters"] = values.get("train_iters", usual["lr_decay_iters"])
        if "data_path" in unusable:
            unusable.add("mock_data")
        if is_open:
            unusable |= {name for name in KEYWORDS if may_come_from_a_checkpoint(name) and name not in given}
        if is_open and "preset" in given:
            unusable |= {"lr", "min_lr", "lr_decay_iters"} - given.keys()

        if missing := [name for name in KEYWORDS if name not in values and name not in unusable]:
            preset = ", or a preset" if "num_layers" in missing else ""
            problems.append(Problem(f"These keywords are required: {', '.join(missing)}.", f"Add them{preset}."))
        flags = {name: value for name, value in values.items() if name not in KEYWORDS}
        fields: dict[str, Any] = {name: values[name] for name in KEYWORDS if name in values and name not in unusable}
        fields |= {
            "flags": _OpenFlags(flags) if is_open else flags,
            "explicit": frozenset(given),
            "inherited": frozenset(taken),
            "own_model": self.own_model,
            "own_data": self._own_data,
            "warnings": (*self._warnings, *warnings, *coarse_moments(values)),
        }
        draft = cast(Settings, _Draft(fields))
        for check in self._checks:
            _run(check, draft, problems)
        if problems:
            _run(missing_data, draft, problems)  # saves the user a round, now that there is an error anyway
            raise ConfigError(*problems)
        return fields


def resolve(keywords: Mapping[str, Any], *, own_model: bool = False, own_data: bool = False) -> Settings:
    """For keywords that take nothing from a checkpoint."""
    return Request(keywords, own_model=own_model, own_data=own_data).settings()


def _unknown_preset(given: Given) -> Iterator[Problem]:
    if (name := given.values.get("preset")) and name not in PRESETS:
        given.unusable.add("preset")
        nearest = "".join(f"Did you mean {each!r}? " for each in get_close_matches(name.lower(), PRESETS, 1))
        yield Problem(f"preset={name!r} is not known.", f"{nearest}Use {one_of(PRESETS)}.", keywords=["preset"])


def _run(check: Check, draft: Settings, problems: list[Problem]) -> None:
    with suppress(_Unusable), collect_into(problems):
        problems.extend(check(draft))


def _fill_from_args_defaults(given: Given) -> list[str]:
    """Adds the entries of `args_defaults` that nothing else sets. Returns a line for each that loses."""
    lost = []
    for name, raw in given.values.get("args_defaults", {}).items():
        entry = read_keywords({name: raw})
        given.problems += [problem.at("In args_defaults") for problem in entry.problems]
        for true_name, value in entry.values.items():
            field = KEYWORDS.get(true_name)
            has_default = field and (field.metadata["chosen"] or field.default not in (None, REQUIRED))
            if true_name in given.values or has_default:
                winner = "your keyword" if true_name in given.values else "the default of"
                lost.append(f"args_defaults' {name}={raw!r} is not used: {winner} {true_name} comes first.")
            else:
                given.values[true_name] = value
    return lost


def _unsaved(given: dict[str, Any]) -> Iterator[str]:
    if "save" not in given:
        yield "No `save` folder is set: nothing of this run will be kept."
