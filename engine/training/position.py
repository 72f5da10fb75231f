"""How far a run has come, and how it ended."""

from dataclasses import dataclass
from pathlib import Path

from pretrain_engine.checkpoints.metadata import CheckpointMetadata


@dataclass
class Position:
    iteration: int = 0
    samples: int = 0
    tokens: int = 0
    loss: float | None = None
    skipped_in_a_row: int = 0

    @classmethod
    def after(cls, saved: CheckpointMetadata | None) -> "Position":
        if saved is None:
            return cls()
        skipped = saved.counters.get("skipped_in_a_row", 0)
        return cls(saved.iteration, saved.consumed_samples, saved.consumed_tokens, saved.loss, skipped)

    def is_at(self, interval: int | None) -> bool:
        return interval is not None and self.iteration % interval == 0


@dataclass(frozen=True)
class Result:
    """How a run ended. The same on every rank."""

    iteration: int  # steps done, those before a resume included
    loss: float | None  # of the last step
    checkpoint: Path | None  # the newest `iter_*` folder in `save`, if there is one
    stopped_by: str | None = None  # a signal's name, "callback", "stop" or an `exit_*` keyword; None for a finished run
