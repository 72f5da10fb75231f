"""Callbacks as a recipe names them: an import path, or a path with the constructor's arguments."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pretrain_engine.callbacks.base import Callback, arguments_of, checked_callbacks
from pretrain_engine.config import import_paths
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, raise_if_any
from pretrain_engine.config.value_types import plain

type Entry = Callback | str | dict[str, Any]

_NOT_PLAIN = "made with arguments that a recipe cannot hold"


def checked_entries(given: Any) -> list[Entry]:
    entries = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if isinstance(given, dict):
        entries = [{path: arguments} for path, arguments in given.items()]
    problems = [problem for entry in entries if isinstance(entry, str | dict) for problem in problems_of(entry)]
    with collect_into(problems):
        checked_callbacks([entry for entry in entries if not isinstance(entry, str | dict)])
    raise_if_any(problems)
    return entries


def problems_of(entry: str | dict[str, Any]) -> Iterator[Problem]:
    named = {entry: None} if isinstance(entry, str) else entry
    if len(named) != 1:
        yield Problem(
            f"callbacks holds {entry!r}.",
            "Write one path an entry, and indent its arguments under it.",
            keywords=["callbacks"],
        )
        return
    ((path, arguments),) = named.items()
    yield from import_paths.problems("callbacks", str(path))
    if not isinstance(arguments, dict | None):
        yield Problem(
            f"callbacks holds {path}: {arguments}.",
            "Give its arguments by name, as numbers, text, lists and dicts.",
            keywords=["callbacks"],
        )


def built(entries: list[Entry]) -> list[Callback]:
    return checked_callbacks([entry if isinstance(entry, Callback) else _build(entry) for entry in entries])


def _build(entry: str | dict[str, Any]) -> Any:
    ((path, arguments),) = ({entry: None} if isinstance(entry, str) else entry).items()
    kind = import_paths.load("callbacks", path)
    try:
        _signature(kind).bind(**arguments or {})
    except TypeError as error:
        raise ConfigError(
            Problem(
                f"callbacks gives {path} arguments that it does not take ({error}).",
                "Mend them.",
                keywords=["callbacks"],
            )
        ) from None
    return kind(**arguments or {})


def _signature(kind: Any) -> inspect.Signature:
    if not isinstance(kind, type):
        return inspect.signature(kind)
    constructor = inspect.getattr_static(kind, "__init__")
    return inspect.Signature() if constructor is object.__init__ else inspect.signature(constructor.__get__(kind))


def named(entry: Entry) -> str | dict[str, Any]:
    """An instance stands for its class and the arguments that it was made with."""
    if not isinstance(entry, Callback):
        return plain(entry)
    path, signature = import_paths.path_of(type(entry)), _signature(type(entry))
    with suppress(TypeError):
        if made_with := arguments_of(entry):
            arguments = signature.bind_partial(*made_with[0]).arguments | made_with[1]
            signature.bind(**arguments)
            return {path: plain(arguments)} if arguments else path
    return {path: _NOT_PLAIN}
