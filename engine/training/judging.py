"""What a run reports of its model between steps: its scores on held-out sets and on tasks."""

from collections.abc import Iterator
from dataclasses import dataclass

from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.batch_source import BatchSource
from pretrain_engine.training.metrics import Record
from pretrain_engine.training.position import Position
from pretrain_engine.training.task_scoring import TaskScorer
from pretrain_engine.training.validation import score


@dataclass(frozen=True)
class Judge:
    """Every rank must take all records."""

    trainer: Trainer
    data: BatchSource
    tokenizer: Tokenizer | None
    task_scorer: TaskScorer | None

    def held_out(self, kind: str, at: Position) -> Iterator[Record]:
        for name in self.data.held_out(kind):
            measured = score(self.trainer, self.data.held_out_pass(name), self.tokenizer)
            head = {"kind": kind, "iteration": at.iteration, "dataset": name[1]}
            yield head | measured | {"consumed_tokens": at.tokens}

    def tasks(self, at: Position) -> Iterator[Record]:
        """Only rank 0 gets any."""
        for task, metrics in self.task_scorer.scores().items() if self.task_scorer else ():
            head = {"kind": "task", "iteration": at.iteration, "task": task}
            yield head | {name: metrics[name] for name in metrics if name not in head} | {"consumed_tokens": at.tokens}
