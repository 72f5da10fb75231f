"""From the user's keywords to `Settings`, or to one ConfigError that lists every mistake."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

from pretrain_engine.config.checks import CHECKS, Check, missing_data
from pretrain_engine.config.defaults import dependent_defaults
from pretrain_engine.config.errors import ConfigError, collect_into
from pretrain_engine.config.keywords import KEYWORDS, REQUIRED, Settings
from pretrain_engine.config.run_checks import RUN_CHECKS
from pretrain_engine.config.spelling import Given, read_keywords

_WITHOUT_EFFECT = {
    "no_async_tensor_model_parallel_allreduce": "Megatron always overlaps that all-reduce",
    "use_contiguous_parameters_in_local_ddp": "Megatron always keeps gradients in contiguous buffers",
    "use_mcore_models": "the model is always a Megatron Core one",
    "no_masked_softmax_fusion": "attention is one fused kernel, softmax included",
}


class _Unusable(Exception):
    """A check asked for a keyword whose own mistake is already reported."""


class _Draft:
    """Stands in for `Settings` while some keywords may be missing or wrong."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> Any:
        raise _Unusable

    chunks = Settings.chunks


def resolve(keywords: Mapping[str, Any], *, own_model: bool = False, own_data: bool = False) -> Settings:
    given = read_keywords(keywords)
    warnings = [*_fill_from_args_defaults(given), *_idle_keywords(given.values)]
    usual = {name: field.default for name, field in KEYWORDS.items() if field.default is not REQUIRED}
    values = usual | dependent_defaults(given.values, own_data) | given.values
    if values["lr_decay_iters"] is None:
        values["lr_decay_iters"] = values.get("train_iters", usual["lr_decay_iters"])
    if "data_path" in given.unusable:
        given.unusable.add("mock_data")

    problems = given.problems
    if missing := [name for name in KEYWORDS if name not in values and name not in given.unusable]:
        problems.append(f"These keywords are required: {', '.join(missing)}. Add them.")
    fields: dict[str, Any] = {name: values[name] for name in KEYWORDS if name in values and name not in given.unusable}
    fields |= {
        "flags": {name: value for name, value in values.items() if name not in KEYWORDS},
        "explicit": frozenset(given.values),
        "own_model": own_model,
        "own_data": own_data,
        "warnings": tuple(warnings),
    }
    draft = cast(Settings, _Draft(fields))
    for check in (*CHECKS, *RUN_CHECKS):
        _run(check, draft, problems)
    if problems:
        _run(missing_data, draft, problems)  # saves the user a round, now that there is an error anyway
        raise ConfigError(*problems)
    return Settings(**fields)


def _run(check: Check, draft: Settings, problems: list[str]) -> None:
    with suppress(_Unusable), collect_into(problems):
        problems.extend(check(draft))


def _fill_from_args_defaults(given: Given) -> list[str]:
    """Adds the entries of `args_defaults` that nothing else sets. Returns a line for each that loses."""
    lost = []
    for name, raw in given.values.get("args_defaults", {}).items():
        entry = read_keywords({name: raw})
        given.problems += [f"In args_defaults: {problem}" for problem in entry.problems]
        for true_name, value in entry.values.items():
            field = KEYWORDS.get(true_name)
            has_default = field and (field.metadata["chosen"] or field.default not in (None, REQUIRED))
            if true_name in given.values or has_default:
                winner = "your keyword" if true_name in given.values else "the default of"
                lost.append(f"args_defaults' {name}={raw!r} is not used: {winner} {true_name} comes first.")
            else:
                given.values[true_name] = value
    return lost


def _idle_keywords(given: dict[str, Any]) -> Iterator[str]:
    for name, instead in _WITHOUT_EFFECT.items():
        if given.get(name, KEYWORDS[name].default) != KEYWORDS[name].default:
            yield f"{name}={given[name]} has no effect: {instead}."
    if "save" not in given:
        interval = f", and save_interval={given['save_interval']} has no effect" if "save_interval" in given else ""
        yield f"No `save` folder is set: nothing of this run will be kept{interval}."
