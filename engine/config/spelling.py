"""Reads keywords as the user wrote them: finds what each name means and checks its value's type."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field
from difflib import get_close_matches
from typing import Any

from pretrain_engine.config import flag_policy, value_types
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS, megatron_arg

UNREAD: Any = object()  # in place of a value whose mistake is already reported
_KEYWORD_OF_ARG = {arg: name for name in KEYWORDS if (arg := megatron_arg(name))}


@dataclass
class Given:
    """Values by their one true name: a keyword's, or else a flag's name in Megatron's args."""

    values: dict[str, Any] = field(default_factory=dict)
    unusable: set[str] = field(default_factory=set)  # given or meant, but with a mistake
    problems: list[Problem] = field(default_factory=list)


def read_keywords(keywords: Mapping[str, Any]) -> Given:
    given = Given()
    written: dict[str, str] = {}
    for name, raw in keywords.items():
        if name not in KEYWORDS and name not in megatron_flags():
            _note_unknown(name, raw, keywords, given)
        elif raw is UNREAD:
            given.unusable.add(name)
        elif raw is None or (name == "preset" and not raw):
            if name == "lr_decay_iters":  # the one keyword whose None is not "unset"
                given.values[name] = None
        elif entry := _read_one(name, raw, given):
            true_name, value = entry
            if given.values.setdefault(true_name, value) != value:
                given.problems.append(
                    Problem(f"{written[true_name]} and {name}={raw!r} disagree.", "Keep one of them.", keywords=[name])
                )
            written[true_name] = f"{name}={raw!r}"
    return given


def _note_unknown(name: str, raw: Any, keywords: Mapping[str, Any], given: Given) -> None:
    spelt = name.lower().replace("-", "_").lstrip("_")
    nearest = get_close_matches(spelt, [*KEYWORDS, "callbacks"], 1, 0.85) or get_close_matches(
        spelt, [*KEYWORDS, *megatron_flags()], 1
    )
    hint = f"Did you mean {nearest[0]}?" if nearest else "docs/keywords.md lists the keywords."
    if name in ("prompts", "reward_fn", "num_rollout") or name.startswith("rollout_"):
        nearest, hint = [], "Rollouts are GSPOEngine's, which a recipe selects with `engine: gspo`."
    given.problems.append(Problem(f"{name} is not a keyword.", hint, keywords=[name]))
    if nearest and nearest[0] not in keywords:
        given.unusable.add(nearest[0])


def _read_one(name: str, raw: Any, given: Given) -> tuple[str, Any] | None:
    true_name, value = name, raw
    if name not in KEYWORDS:
        flag = megatron_flags()[name]
        true_name = _KEYWORD_OF_ARG.get(flag.arg, flag.arg)
        try:
            value = flag.arg_value(raw)
        except ValueError:
            _note_wrong_value(name, raw, flag.expected, true_name, given)
            return None
        if true_name not in KEYWORDS:
            if flag_policy.reach_of(flag.arg):
                return true_name, value
            # Asking for what happens anyway, such as finetune=False, is no mistake.
            anyway = flag_policy.FIXED.get(flag.arg, flag.default)
            is_implied = value is True and flag_policy.matches(flag.arg, flag_policy.IMPLIED)
            if not is_implied and value != (bool(anyway) if flag.type == "bool" else anyway):
                given.problems.append(flag_policy.refusal(name, flag.arg))
            return None
        if KEYWORDS[true_name].metadata["negated"]:
            value = not value
    return _converted(KEYWORDS[true_name], value, name, raw, given)


def _converted(declared: Field[Any], value: Any, name: str, raw: Any, given: Given) -> tuple[str, Any] | None:
    try:
        return declared.name, value_types.convert(declared.type, value)
    except ValueError:
        _note_wrong_value(name, raw, value_types.describe(declared.type), declared.name, given)
        return None


def read_declared(declared: Field[Any], raw: Any, given: Given) -> None:
    """A keyword that has one name, and is not among the class's."""
    if raw is UNREAD:
        given.unusable.add(declared.name)
    elif entry := _converted(declared, raw, declared.name, raw, given):
        given.values[declared.name] = entry[1]


def _note_wrong_value(name: str, raw: Any, expected: str, true_name: str, given: Given) -> None:
    quoted = isinstance(raw, str) and ("number" in expected or expected.startswith("True"))
    given.problems.append(
        Problem(f"{name}={raw!r} is not valid.", f"Give {expected}{', not text' if quoted else ''}.", keywords=[name])
    )
    given.unusable.add(true_name)
