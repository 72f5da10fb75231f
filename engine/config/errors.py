"""The errors that reach a user: a mistake, and a run that cannot go on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pretrain_engine.config.variables import without_secrets


@dataclass(frozen=True)
class Problem:
    """One mistake. `str(problem)` is its message: the cause, then the fix."""

    cause: str
    fix: str = ""
    # Those at fault, the likeliest first. They lead a recipe's reader to the line.
    keywords: Sequence[str] = field(default=(), kw_only=True, compare=False)

    def __str__(self) -> str:
        return without_secrets(f"{self.cause} {self.fix}" if self.fix else self.cause)

    def at(self, place: str) -> "Problem":
        """The same, with where it was found, such as a file's line or a rank."""
        return replace(self, cause=f"{place}: {self.cause}")

    def with_advice(self, advice: str) -> "Problem":
        return replace(self, fix=f"{self.fix} {advice}".strip())


class ConfigError(ValueError):
    """One or more mistakes in keywords or input.

    `problems` has each one's message, and `details` each one as a `Problem`.
    """

    def __init__(self, *problems: Problem | str) -> None:
        details = [Problem(each) if isinstance(each, str) else each for each in problems]
        self.details = list(dict.fromkeys(details))
        self.problems = [str(each) for each in self.details]
        super().__init__(*self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return f"{len(self.problems)} mistakes:" + "".join(f"\n  - {text}" for text in self.problems)


class TrainingError(RuntimeError):
    """A run that had started cannot go on, and its checkpoints are unharmed. The message has the cause and the fix."""


def raise_if_any(problems: Iterable[Problem]) -> None:
    found = list(problems)
    if found:
        raise ConfigError(*found)


@contextmanager
def collect_into(problems: list[Problem]) -> Iterator[None]:
    """Notes the block's ConfigError and goes on, so that later checks report too."""
    try:
        yield
    except ConfigError as error:
        problems.extend(error.details)


def one_of(values: Iterable[object]) -> str:
    """`1, 2 or 3`."""
    *others, last = (str(value) for value in values)
    return f"{', '.join(others)} or {last}" if others else last
