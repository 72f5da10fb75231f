"""The training loop."""

import time
from dataclasses import dataclass
from pathlib import Path

from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.trainer import Batches, Step, Trainer
from pretrain_engine.training.datasets import RunData
from pretrain_engine.training.metrics import Record
from pretrain_engine.training.report import Report
from pretrain_engine.training.saving import Position, Saver
from pretrain_engine.training.validation import score


@dataclass(frozen=True)
class Result:
    """How a run ended. The same on every rank."""

    iteration: int  # steps done, those before a resume included
    loss: float | None  # of the last step
    checkpoint: Path | None  # the newest `iter_*` folder; None without `save`


@dataclass(frozen=True)
class Loop:
    settings: Settings
    trainer: Trainer
    data: RunData
    report: Report
    saver: Saver | None
    flops_per_token_and_device: float
    peak_tflops: float | None

    def train(self, at: Position, batches: Batches) -> Result:
        s = self.settings
        while True:
            started = time.perf_counter()
            step = self.trainer.step(batches)
            at.iteration += 1
            at.samples += s.global_batch_size
            at.tokens += s.global_batch_size * s.seq_length
            at.loss = step.loss
            record = self._train_record(at, step, time.perf_counter() - started)

            finished = at.iteration == s.train_iters
            stopping = finished or _is_due(at, s.exit_interval)
            self.report.advance(record)
            if stopping or _is_due(at, s.log_interval):
                self.report.record(record)
            if finished or _is_due(at, s.eval_interval):
                self._score("valid", at)
            if finished:
                self._score("test", at)
            checkpoint = self._save(at) if stopping or _is_due(at, s.save_interval) else None
            if stopping:
                return Result(at.iteration, at.loss, checkpoint)

    def _score(self, kind: str, at: Position) -> None:
        for name in self.data.held_out(kind):
            measured = score(self.trainer, self.data.held_out_pass(name))
            self.report.record({"kind": kind, "iteration": at.iteration, "dataset": name[1]} | measured)

    def _save(self, at: Position) -> Path | None:
        if self.saver is None:
            return None
        self.report.flush()  # a resumed run will not write these steps again
        checkpoint = self.saver.save(at)
        self.report.say(f"step {at.iteration}/{self.settings.train_iters}  saved {checkpoint}")
        return checkpoint

    def _train_record(self, at: Position, step: Step, seconds: float) -> Record:
        tokens_per_second = self.settings.global_batch_size * self.settings.seq_length / seconds
        tflops = tokens_per_second * self.flops_per_token_and_device / 1e12
        record = {
            "kind": "train",
            "iteration": at.iteration,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "lr": step.lr,
            "consumed_samples": at.samples,
            "consumed_tokens": at.tokens,
            "step_seconds": seconds,
            "tokens_per_second": tokens_per_second,
            "tflops_per_device": tflops,
            "mfu": tflops / self.peak_tflops if self.peak_tflops else None,
        }
        others = {f"reported_{name}" if name in record else name: value for name, value in step.others.items()}
        return record | others | ({"skipped": True} if step.skipped else {})


def _is_due(at: Position, interval: int | None) -> bool:
    return interval is not None and at.iteration % interval == 0
