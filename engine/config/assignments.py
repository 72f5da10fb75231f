"""Reads `key=value` arguments. The keyword's type decides what its text means."""

from collections.abc import Sequence
from typing import Any

import yaml

from pretrain_engine.config import value_types
from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.config.flags import megatron_flags
from pretrain_engine.config.keywords import KEYWORDS

_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "none": None,
    "null": None,
}
_STRUCTURED = (value_types.Sources, value_types.Shares, value_types.Names)


def read_assignments(arguments: Sequence[str]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    problems = []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        name = name.lstrip("-").replace("-", "_")
        if not equals or not name:
            problems.append(f"{argument!r} is not of the form key=value. Write, for example, train_iters=100.")
        elif name in keywords:
            problems.append(f"{name} is given twice. Keep one.")
        else:
            try:
                keywords[name] = _value(name, text)
            except yaml.YAMLError:
                problems.append(f"{argument} is not a valid list or dict. Write [a, b] or {{a: 1, b: 2}}.")
    raise_if_any(problems)
    return keywords


def _value(name: str, text: str) -> Any:
    declared = value_types.required_part(KEYWORDS[name].type) if name in KEYWORDS else None
    flag = megatron_flags().get(name)
    if text in ("None", "null"):
        return None
    if declared in (value_types.Text, value_types.Location):
        return text
    takes_text = declared in _STRUCTURED or (flag is not None and flag.type == "str")
    if text.startswith(("[", "{")) and not (takes_text and flag and not flag.many and declared is None):
        # BaseLoader leaves every scalar as text, where YAML 1.1 would read 1e-4 as text and 010 as 8.
        tree = yaml.load(text, yaml.BaseLoader)
        return tree if takes_text and declared is not value_types.Shares else _scalars(tree)
    return text if takes_text else _scalars(text)


def _scalars(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _scalars(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_scalars(item) for item in tree]
    for number in (int, float):
        try:
            return number(tree)
        except ValueError:
            continue
    return _WORDS.get(tree.lower(), tree)
