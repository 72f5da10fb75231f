"""A user's object as a recipe names it: an import path, or a path with the constructor's arguments."""

import copy
import inspect
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from pretrain_engine.config import import_paths
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.value_types import is_plain, plain

type Reference = str | dict[str, Any]

_NOT_PLAIN = "made with arguments that a recipe cannot hold"
# By each instance's id. Not an attribute, where a `state_dict` that returns `vars(self)` would find it.
_arguments: dict[int, Any] = {}


class Nameable:
    def __new__(cls, *arguments: Any, **by_name: Any) -> Self:
        """Remembers the arguments, with which a launch makes the same object on each rank."""
        if (arguments or by_name) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        made = super().__new__(cls)
        if is_plain([arguments, by_name]):
            # A copy, since an argument may later refer to the object, and would then keep it alive.
            _arguments[id(made)] = copy.deepcopy((arguments, by_name))
            weakref.finalize(made, _arguments.pop, id(made), None)
        return made


def problems(keyword: str, reference: Reference) -> Iterator[Problem]:
    named = {reference: None} if isinstance(reference, str) else reference
    if len(named) != 1:
        fix = "Write one path an entry, and indent its arguments under it."
        yield Problem(f"{keyword} holds {reference!r}.", fix, keywords=[keyword])
        return
    ((path, arguments),) = named.items()
    yield from import_paths.problems(keyword, str(path))
    if not isinstance(arguments, dict | None):
        fix = "Give its arguments by name, as numbers, text, lists and dicts."
        yield Problem(f"{keyword} holds {path}: {arguments}.", fix, keywords=[keyword])


def build(keyword: str, reference: Reference) -> Any:
    """This imports the user's file."""
    named = {reference: None} if isinstance(reference, str) else reference
    ((path, arguments),) = named.items()
    kind = import_paths.load(keyword, path)
    try:
        _signature(kind).bind(**arguments or {})
    except TypeError as error:
        cause = f"{keyword} gives {path} arguments that it does not take ({error})."
        fix = f"Mend them: it takes {', '.join(_signature(kind).parameters) or 'none'}."
        raise ConfigError(Problem(cause, fix, keywords=[keyword])) from None
    return kind(**arguments or {})


def reference_to(entry: Nameable | Reference) -> Reference:
    """An instance stands for its class and the arguments that it was made with."""
    if not isinstance(entry, Nameable):
        reference: Reference = plain(entry)
        return reference
    path = import_paths.path_of(type(entry))
    signature = _signature(type(entry))
    with suppress(KeyError, TypeError):
        positional, by_name = _arguments[id(entry)]
        arguments = signature.bind_partial(*positional).arguments | by_name
        signature.bind(**arguments)
        return {path: plain(arguments)} if arguments else path
    return {path: _NOT_PLAIN}  # which `problems` refuses


def _signature(kind: Any) -> inspect.Signature:
    """Of a class, that of its `__init__`. `inspect` would take that of `Nameable.__new__`."""
    if not isinstance(kind, type):
        return inspect.signature(kind)
    constructor = inspect.getattr_static(kind, "__init__")
    if constructor is object.__init__:
        return inspect.Signature()
    return inspect.signature(constructor.__get__(kind))
