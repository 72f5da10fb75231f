"""Settings of which some are not known, so that one mistake does not hide the others."""

from collections.abc import Collection, Mapping
from typing import Any

from pretrain_engine.config.inheriting import may_come_from_a_checkpoint
from pretrain_engine.config.keywords import Settings


class Undecided(Exception):
    """A check has read a keyword whose own mistake is already reported, or that a checkpoint may still give.

    Nothing else excuses a check. It runs again when the mistake is mended, or the checkpoint is read.
    """


class PartialSettings(Settings):
    def __init__(self, fields: Mapping[str, Any], unknown: Collection[str]) -> None:
        object.__setattr__(self, "_unknown", frozenset(unknown))  # as a frozen dataclass must
        vars(self).update(fields)

    def __getattribute__(self, name: str) -> Any:
        if name in object.__getattribute__(self, "_unknown"):
            raise Undecided(name)
        return object.__getattribute__(self, name)


class OpenFlags(dict[str, Any]):
    """The flags, while a checkpoint may still add those of its model."""

    def __contains__(self, name: object) -> bool:
        if super().__contains__(name):
            return True
        if may_come_from_a_checkpoint(str(name)):
            raise Undecided(name)
        return False

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __or__(self, other: Any) -> Any:
        return OpenFlags({**self, **other})
