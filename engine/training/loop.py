"""The training loop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.chunks import Batches
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.runtime.watchdog import Watchdog
from pretrain_engine.training.batch_source import Abandoned, BatchSource, NoBatch
from pretrain_engine.training.goodput import Goodput
from pretrain_engine.training.hooks import Hooks
from pretrain_engine.training.metrics import Record, TrainRecords
from pretrain_engine.training.position import Position, Result
from pretrain_engine.training.report import Report
from pretrain_engine.training.saving import Saver
from pretrain_engine.training.skipping import judge_step
from pretrain_engine.training.stopping import Stops
from pretrain_engine.training.validation import score

_FIRST_STEP_ALLOWANCE = 3  # times the watchdog's usual one: it compiles, connects and starts the loaders


@dataclass(frozen=True, kw_only=True)
class Loop:
    settings: Settings
    at: Position
    ranks: Ranks
    trainer: Trainer
    data: BatchSource
    records: TrainRecords
    report: Report
    saver: Saver | None
    hooks: Hooks
    stops: Stops
    goodput: Goodput
    watchdog: Watchdog

    def train(self) -> Result:
        s = self.settings
        at = self.at
        first = self.at.iteration
        with self._long_timeout("start_up"):
            self.hooks.call("on_train_start", at.iteration)
            stopped_by = self.stops.agreed(has_stepped=False)
        while not stopped_by and at.iteration < s.train_iters:
            batches = self._next_batches(has_stepped=at.iteration > first)
            if not batches:
                return self._end(self.stops.agreed() or "stop")
            unlogged = self._step(*batches, is_first=at.iteration == first)
            finished = at.iteration == s.train_iters
            saves = finished or at.is_at(s.save_interval) or at.is_at(s.exit_interval)
            validates = finished or at.is_at(s.eval_interval) or (saves and s.keep_best)
            validation = self._score("valid") if validates else None
            if finished:
                self._score("test")
            else:
                stopped_by = self.stops.agreed() or ("exit_interval" if at.is_at(s.exit_interval) else None)
            if stopped_by and unlogged:
                self.report.record(unlogged)
            self._save(validation, begins=saves or bool(stopped_by), waits=finished or bool(stopped_by))
            # Who stops a job seldom waits long, so there the checkpoint comes before its score.
            if stopped_by and self.saver and s.keep_best and not validates:
                validation = self._score("valid")
                if validation:
                    self.saver.rank_newest(validation)
        return self._end(stopped_by)

    def _next_batches(self, *, has_stepped: bool) -> tuple[Batches, int] | None:
        """None if the run was asked to stop meanwhile. Without a batch, it saves the steps so far."""
        try:
            with self._long_timeout("training") if self.data.is_slow else nullcontext():
                return self.data.next_step(self.at, self.stops.raise_if_stop_requested)
        except NoBatch as error:
            self._save(None, begins=has_stepped and not self.at.is_at(self.settings.save_interval), waits=True)
            if isinstance(error, Abandoned):
                return None
            if not (self.saver and self.saver.newest):
                raise
            raise NoBatch(f"{error} The run goes on from {self.saver.newest}.") from error.__cause__

    def _step(self, batches: Batches, length: int, *, is_first: bool) -> Record | None:
        """Returns the step's record if it was not one to log."""
        s = self.settings
        at = self.at
        allowance = self.watchdog.seconds * (_FIRST_STEP_ALLOWANCE if is_first else 1)
        with self.goodput.during("training"), self.watchdog.during(f"step {at.iteration + 1}", allowance):
            started = time.perf_counter()
            step = self.trainer.step(batches, length)
            at.iteration += 1
            at.samples += s.global_batch_size
            at.tokens += s.global_batch_size * length
            at.loss = step.loss
            record = self.records.of(at, step, length, time.perf_counter() - started)
            self.report.advance(record)
            logs = (
                at.iteration == s.train_iters or at.is_at(s.log_interval) or at.is_at(s.exit_interval) or step.skipped
            )
            if logs:
                self.report.record(record)
            judge_step(step, at, s, self.data, self.report)
            further = self.data.after_step(at, step)
            if further:
                self.report.record(further)
            self.hooks.call("on_step_end", at.iteration, record)
        return None if logs else record

    def _score(self, kind: str) -> Record | None:
        """Scores every set of the kind. Returns the first one's record."""
        records = []
        iteration = self.at.iteration
        with self.goodput.during("validation"), self.watchdog.during(f"the validation after step {iteration}"):
            for name in self.data.held_out(kind):
                measured = score(self.trainer, self.data.held_out_pass(name))
                records.append({"kind": kind, "iteration": iteration, "dataset": name[1]} | measured)
                self.report.record(records[-1])
                self.hooks.call("on_validation_end", iteration, records[-1])
        return next(iter(records), None)

    def _save(self, validation: Record | None, *, begins: bool, waits: bool) -> None:
        saver = self.saver
        if not saver or not (begins or waits or saver.is_written()):
            return
        with self._long_timeout("saving"):
            self._finish_save(saver)
            if begins:
                saver.begin(self.at, self.hooks.states(), self.goodput.seconds(), validation)
            if waits or not self.settings.async_save:
                self._finish_save(saver)

    def _finish_save(self, saver: Saver) -> None:
        checkpoint = saver.finish()
        if checkpoint:
            self.hooks.call("on_checkpoint_saved", self.at.iteration, checkpoint)

    def _end(self, stopped_by: str | None) -> Result:
        at = self.at
        with self._long_timeout("saving"):
            self.hooks.call("on_train_end", at.iteration)
        if stopped_by:
            then = "Without `save`, nothing is kept."
            if self.saver:
                then = "Run the same command again to go on."
            self.report.log(f"Stopped by {stopped_by} after step {at.iteration}. {then}")
        self.report.record(self.goodput.record(at.iteration))
        return Result(at.iteration, at.loss, self.saver.newest if self.saver else None, stopped_by)

    @contextmanager
    def _long_timeout(self, phase: str) -> Iterator[None]:
        """Around disks and users' hooks, which may take far longer than a step, and on one rank alone."""
        doing = f"{phase.replace('_', '-')} after step {self.at.iteration}"
        with self.goodput.during(phase), self.watchdog.during(doing, self.settings.distributed_timeout_minutes * 60):
            yield
            self.ranks.barrier()
