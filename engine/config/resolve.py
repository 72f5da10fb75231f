"""From the user's keywords to `Settings`, or to one ConfigError that lists every mistake."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from pretrain_engine.config import import_paths, registry
from pretrain_engine.config.checks import CHECKS
from pretrain_engine.config.combinations import COMBINATION_CHECKS
from pretrain_engine.config.data_checks import missing_data
from pretrain_engine.config.defaults import dependent_defaults
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, one_of
from pretrain_engine.config.inheriting import inherited, may_come_from_a_checkpoint
from pretrain_engine.config.keywords import KEYWORDS, REQUIRED, Settings
from pretrain_engine.config.partial import OpenFlags, PartialSettings, Undecided
from pretrain_engine.config.presets import PRESETS
from pretrain_engine.config.registry import Check
from pretrain_engine.config.run_checks import RUN_CHECKS
from pretrain_engine.config.speed_checks import SPEED_CHECKS, coarse_moments
from pretrain_engine.config.spelling import Given, read_keywords
from pretrain_engine.config.table import is_model_keyword


@dataclass(frozen=True)
class _Merged:
    """The user's keywords over a checkpoint's, a preset's and the defaults."""

    fields: dict[str, Any]  # of `Settings`
    unknown: set[str]  # the keywords that have no usable value
    missing: list[str]  # the required ones among them that nobody has given

    def problems_of(self, checks: Iterable[Check]) -> list[Problem]:
        settings = PartialSettings(self.fields, self.unknown)
        problems: list[Problem] = []
        for check in checks:
            with suppress(Undecided), collect_into(problems):
                problems.extend(check(settings))
        return problems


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
        self.own_model = own_model
        self._own_data = own_data
        self._checks = (*registry.CHECKS, *CHECKS, *RUN_CHECKS, *SPEED_CHECKS, *COMBINATION_CHECKS, *checks)
        self._given = read_keywords(keywords)
        stated = set(self._given.values)
        self._warnings = _fill_from_args_defaults(self._given)
        if "save" not in self._given.values:
            self._warnings.append("No `save` folder is set: nothing of this run will be kept.")
        self._last_resorts = self._given.values.keys() - stated - {"preset"}  # from args_defaults
        _check_the_preset(self._given)
        named = {*self._given.values, *self._given.unusable}
        self.inherits = bool(named & {"load", "pretrained_checkpoint"})
        self._check(self._before_the_checkpoint())

    @property
    def given(self) -> dict[str, Any]:
        """Keywords that make the same request."""
        return {name: value for name, value in self._given.values.items() if name not in self._last_resorts}

    def value(self, name: str) -> Any:
        """Of a keyword that nothing but the user sets."""
        return self._given.values.get(name, KEYWORDS[name].default)

    def settings(self, of_checkpoint: Mapping[str, Any] | None = None) -> Settings:
        """Every check has now had its say, since no keyword is unknown."""
        merged = self._merged(of_checkpoint or {})
        self._check(merged)
        return Settings(**merged.fields)

    def problems_of(self, *checks: Check) -> list[Problem]:
        """What further checks find, as far as they can tell without the checkpoint."""
        return self._before_the_checkpoint().problems_of(checks)

    def unnamed_functions(self) -> Iterator[Problem]:
        """Those among the keywords that another process could not import, such as a lambda."""
        for name in self._given.functions:
            yield from import_paths.problems(name, self._given.values[name])

    def _before_the_checkpoint(self) -> _Merged:
        return self._merged(None if self.inherits else {})

    def _check(self, merged: _Merged) -> None:
        problems = list(self._given.problems)
        if merged.missing:
            fix = "Add them."
            if "num_layers" in merged.missing:
                fix = "Add them, or a preset."
            problems.append(Problem(f"These keywords are required: {', '.join(merged.missing)}.", fix))
        problems += merged.problems_of(self._checks)
        if not problems:
            problems += merged.problems_of(registry.FINAL_CHECKS)
        if problems:
            # A script may still make its data, but now that there is an error anyway this saves the user a round.
            raise ConfigError(*problems, *merged.problems_of([missing_data]))

    def _merged(self, of_checkpoint: Mapping[str, Any] | None) -> _Merged:
        """`of_checkpoint` is None while it is not known."""
        is_open = of_checkpoint is None or "preset" in self._given.unusable  # the model's keywords may still come
        taken = {} if is_open else inherited(self.given, of_checkpoint or {})
        has_a_model = is_open or "num_layers" in (of_checkpoint or {}) or "preset" in self._given.values
        lost = sorted(name for name in self._last_resorts if name in taken or (has_a_model and is_model_keyword(name)))
        given = {name: value for name, value in self._given.values.items() if name not in lost}

        usual = {name: declared.default for name, declared in KEYWORDS.items() if declared.default is not REQUIRED}
        values = usual | dependent_defaults(taken | given, self._own_data) | taken | given
        if values["lr_decay_iters"] is None:
            values["lr_decay_iters"] = values.get("train_iters", usual["lr_decay_iters"])
        unusable = self._unusable(given, is_open=is_open)
        missing = [name for name in KEYWORDS if name not in values and name not in unusable]

        known = {name: value for name, value in values.items() if name in KEYWORDS and name not in unusable}
        flags = {name: value for name, value in values.items() if name not in KEYWORDS}
        warnings = [f"args_defaults' {name} is not used: the checkpoint or the preset comes first." for name in lost]
        fields = {name: value for name, value in known.items() if name in Settings.__dataclass_fields__}
        fields |= {
            "registered": {name: value for name, value in known.items() if name not in fields},
            "functions": self._given.functions,
            "flags": OpenFlags(flags) if is_open else flags,
            "explicit": frozenset(given),
            "inherited": frozenset(taken),
            "own_model": self.own_model,
            "own_data": self._own_data,
            "warnings": (*self._warnings, *warnings, *coarse_moments(values)),
        }
        return _Merged(fields, KEYWORDS.keys() - known.keys(), missing)

    def _unusable(self, given: Mapping[str, Any], *, is_open: bool) -> set[str]:
        unusable = set(self._given.unusable)
        if "data_path" in unusable:  # its default follows from that
            unusable.add("mock_data")
        if is_open:
            unusable |= {name for name in KEYWORDS if may_come_from_a_checkpoint(name) and name not in given}
        if is_open and "preset" in given:
            unusable |= {"lr", "min_lr", "lr_decay_iters"} - given.keys()
        return unusable


def resolve(keywords: Mapping[str, Any], *, own_model: bool = False, own_data: bool = False) -> Settings:
    """For keywords that take nothing from a checkpoint."""
    return Request(keywords, own_model=own_model, own_data=own_data).settings()


def _check_the_preset(given: Given) -> None:
    name = given.values.get("preset")
    if not name or name in PRESETS:
        return
    fix = f"Use {one_of(PRESETS)}."
    nearest = get_close_matches(name.lower(), PRESETS, 1)
    if nearest:
        fix = f"Did you mean {nearest[0]!r}? {fix}"
    given.unusable.add("preset")
    given.problems.append(Problem(f"preset={name!r} is not known.", fix, keywords=["preset"]))


def _fill_from_args_defaults(given: Given) -> list[str]:
    """Adds the entries of `args_defaults` that nothing else sets. Returns a warning for each that loses."""
    warnings = []
    for name, raw in given.values.get("args_defaults", {}).items():
        entry = read_keywords({name: raw})
        given.problems += [problem.at("In args_defaults") for problem in entry.problems]
        for true_name, value in entry.values.items():
            declared = KEYWORDS.get(true_name)
            has_default = declared and (declared.metadata["chosen"] or declared.default not in (None, REQUIRED))
            if true_name in given.values or has_default:
                winner = "your keyword" if true_name in given.values else "the default of"
                warnings.append(f"args_defaults' {name}={raw!r} is not used: {winner} {true_name} comes first.")
            else:
                given.values[true_name] = value
                given.functions |= entry.functions
    return warnings
