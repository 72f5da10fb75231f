"""A recipe's `launch` section."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from typing import Any

from pretrain_engine.config.errors import Problem, one_of, raise_if_any
from pretrain_engine.config.value_types import plain

_DURATION = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_UNITS = {"": 60, "m": 60, "h": 3600, "d": 86400}


def _whole(least: int) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        if not re.fullmatch(r"[0-9]+", str(value)) or int(value) < least:
            raise ValueError(f"a whole number from {least}")
        return int(value)

    return read


def _seconds(value: Any) -> int:
    if clock := _DURATION.fullmatch(str(value)):
        seconds = sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    else:
        amount = re.fullmatch(r"([0-9]+) ?([mhd]?)", str(value))
        seconds = int(amount[1]) * _UNITS[amount[2]] if amount else 0
    if not seconds:  # 04:00 would be four minutes to Slurm, and four hours to most people
        raise ValueError("a duration as HH:MM:SS or D-HH:MM:SS, or as 90m, 4h or 2d")
    return seconds


def _text(pattern: str, expected: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str | int) or not re.fullmatch(pattern, str(value)):
            raise ValueError(expected)
        return str(value)

    return read


def _several(read: Callable[[Any], str]) -> Callable[[Any], tuple[str, ...]]:
    return lambda value: tuple(map(read, value if isinstance(value, list) else [value]))


def _variables(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("names with their values")
    name, text = _text(r"[A-Za-z_][A-Za-z0-9_]*", "variables' names of letters, digits and _"), _text(r"[^\0]*", "text")
    return {name(key): text("" if each is None else each) for key, each in value.items()}


def _sbatch_args(value: Any) -> tuple[str, ...]:
    words = re.split(r"\s+(?=-)", value.strip()) if isinstance(value, str) else value
    one = _text(r"--[a-z][a-z0-9-]*(=[^\x00-\x1f\"\\]+)?", 'options as --name or --name=value, without " or \\')
    return _several(one)(words)


def _words(value: Any) -> tuple[str, ...]:
    try:
        words = shlex.split(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("a command whose quotes are closed") from None
    return _several(_text(r"[^\0]*", "a command, as text or as a list of words"))(words)


def _option(read: Callable[[Any], Any], default: Any = None, *, of_slurm: bool = False) -> Any:
    return field(default_factory=lambda: default, metadata={"read": read, "of_slurm": of_slurm})


_NAME = _text(r"[\w.,+@:-]+", "a name without spaces or quotes")


@dataclass(frozen=True)
class LaunchOptions:
    nodes: int = _option(_whole(1), 1)
    devices: int | None = _option(_whole(1))  # on each node
    restarts: int = _option(_whole(0), 3)
    env: Mapping[str, str] = _option(_variables, {})
    rollout_devices: int | None = _option(_whole(1))  # of each SGLang server
    rollout_command: tuple[str, ...] = _option(_words, ())  # that starts one
    rollout_nodes: int | None = _option(_whole(1), of_slurm=True)  # with a server each
    time: int | None = _option(_seconds, of_slurm=True)  # in seconds
    partition: str | None = _option(_NAME, of_slurm=True)
    account: str | None = _option(_NAME, of_slurm=True)
    container: str | None = _option(_text(r"[^\x00-\x1f-][^\x00-\x1f]*", "an image's name or path"), of_slurm=True)
    mounts: tuple[str, ...] = _option(
        _several(_text(r"[^\x00-\x1f,]+", "PATH or PATH:PATH, without commas")), (), of_slurm=True
    )
    setup: tuple[str, ...] = _option(_several(_text(r"[^\0]+", "lines of shell")), (), of_slurm=True)
    sbatch_args: tuple[str, ...] = _option(_sbatch_args, (), of_slurm=True)

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "LaunchOptions":
        readers = {each.name: each.metadata["read"] for each in fields(cls)}
        values, problems = {}, []
        for name, value in plain(given).items():
            if name not in readers:
                hint = one_of(get_close_matches(name, readers, 1) or readers)
                problems.append(
                    Problem(
                        f"launch.{name} is not a key of `launch`.",
                        f"Use {hint}.",
                        keywords=[f"launch.{name}"],
                    )
                )
            elif value is not None:
                try:
                    values[name] = readers[name](value)
                except ValueError as error:
                    problems.append(
                        Problem(
                            f"launch.{name}={value!r} is not valid.",
                            f"Give {error}.",
                            keywords=[f"launch.{name}"],
                        )
                    )
        if values.get("mounts") and not given.get("container"):
            problems.append(
                Problem(
                    "launch.mounts is for a container.",
                    "Add launch.container, or remove it.",
                    keywords=["launch.mounts"],
                )
            )
        for name in ("rollout_command", "rollout_nodes"):
            if values.get(name) and not given.get("rollout_devices"):
                problems.append(
                    Problem(
                        f"launch.{name} is for rollout servers.",
                        "Add launch.rollout_devices, or remove it.",
                        keywords=[f"launch.{name}"],
                    )
                )
        raise_if_any(problems)
        return cls(**values)

    @property
    def only_for_slurm(self) -> list[str]:
        return [each.name for each in fields(self) if each.metadata["of_slurm"] and getattr(self, each.name)]
