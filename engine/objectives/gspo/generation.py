"""The interface behind which responses are generated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    ids: list[int]  # of the prompt
    seed: int


@dataclass(frozen=True)
class Generated:
    ids: list[int]  # with the end token, if there came one
    log_probabilities: list[float]  # of each, at the sampling's temperature
    truncated: bool
    weights_version: int


class Generator(Protocol):
    def generate(
        self, requests: list[Request], weights_version: int, raise_if_stop_requested: Callable[[], None]
    ) -> list[Generated]:
        """A response to each, from the trainer's present weights. Every rank must call it, and gets them all.

        The function raises `Abandoned` on a rank that is asked to stop. That, and any NoBatch, is raised on every rank.
        """

    def close(self) -> None: ...
