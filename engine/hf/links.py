"""Links between the fields of a Hugging Face config and our keywords. Each one works in both directions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pretrain_engine.config.errors import one_of
from pretrain_engine.models.part import Model

type Fields = dict[str, Any]


class Untranslatable(Exception):
    """The message names the field and its value, and says what is supported."""


@dataclass(frozen=True)
class Link:
    """`write` does its best with any model. What it could not express shows when its result is read back."""

    fields: tuple[str, ...]
    read: Callable[[Fields], Model]
    write: Callable[[Model], Fields]


def same(field: str, keyword: str) -> Link:
    return Link((field,), lambda config: {keyword: config[field]}, lambda model: {field: model[keyword]})


def opposite(field: str, keyword: str) -> Link:
    return Link((field,), lambda config: {keyword: not config[field]}, lambda model: {field: not model[keyword]})


def choice(field: str, meanings: dict[Any, Model]) -> Link:
    """The field has one of these values. The first that fits a model is written."""

    def read(config: Fields) -> Model:
        if config[field] not in meanings:
            raise Untranslatable(f"{field}={config[field]!r} (supported: {one_of(map(repr, meanings))})")
        return meanings[config[field]]

    def write(model: Model) -> Fields:
        fitting = (value for value, meaning in meanings.items() if meaning.items() <= model.items())
        return {field: next(fitting, next(iter(meanings)))}

    return Link((field,), read, write)


def only(field: str, value: Any) -> Link:
    return choice(field, {value: {}})


def if_stated(field: str, value: Any) -> Link:
    """For a field that a config may lack, and that we carry out with this value alone. It is never written."""

    def read(config: Fields) -> Model:
        if config.get(field) not in (None, value):
            raise Untranslatable(f"{field}={config[field]!r} (supported: {value!r})")
        return {}

    return Link((field,), read, lambda _: {})


def for_other_readers(field: str, value: Any) -> Link:
    """As `if_stated`, but written: transformers does without it, and other programs would assume another value."""
    return Link((field,), if_stated(field, value).read, lambda _: {field: value})


def always(**keywords: Any) -> Link:
    """What the family's code does whatever its config says."""
    return Link((), lambda _: keywords, lambda _: {})
