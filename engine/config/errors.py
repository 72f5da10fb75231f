"""The errors that reach a user: a mistake, and a run that cannot go on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class ConfigError(ValueError):
    """One or more mistakes in keywords or input. `problems` has one entry each, with its fix."""

    def __init__(self, *problems: str) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} mistakes:" + "".join(f"\n  - {text}" for text in self.problems)


class TrainingError(RuntimeError):
    """A run that had started cannot go on, and its checkpoints are unharmed. The message has the cause and the fix."""


def raise_if_any(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise ConfigError(*found)


@contextmanager
def collect_into(problems: list[str]) -> Iterator[None]:
    """Notes the block's ConfigError and goes on, so that later checks report too."""
    try:
        yield
    except ConfigError as error:
        problems.extend(error.problems)


def one_of(values: Iterable[object]) -> str:
    """`1, 2 or 3`."""
    *others, last = (str(value) for value in values)
    return f"{', '.join(others)} or {last}" if others else last
