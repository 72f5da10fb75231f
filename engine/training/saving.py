"""Saves the run. Training waits for a copy in host memory; a thread writes, publishes and prunes."""

import math
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pretrain_engine.checkpoints import compatibility, evidence, folders, replicas, retention, writer
from pretrain_engine.checkpoints.metadata import TOKENIZER_FOLDER, CheckpointMetadata
from pretrain_engine.checkpoints.retention import Ledger
from pretrain_engine.checkpoints.snapshot import Snapshots
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime import megatron_files
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.ranks import Ranks, SharedTrainingError
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.architecture import Architecture
from pretrain_engine.training.batch_source import BatchSource
from pretrain_engine.training.metrics import Record
from pretrain_engine.training.position import Position
from pretrain_engine.training.probing import take_evidence
from pretrain_engine.training.report import Report


@dataclass
class Saver:
    """Every rank must call its methods at the same points."""

    folder: Path
    settings: Settings
    device: Device
    ranks: Ranks
    output: MegatronOutput
    trainer: Trainer
    data: BatchSource
    architecture: Architecture
    tokenizer: Tokenizer | None
    ledger: Ledger
    report: Report
    newest: Path | None
    kernels: dict[str, Any]  # what tuning chose
    takes_evidence: bool
    _pending: tuple[int, Future[list[str]]] | None = None  # an iteration, and what pruning will have to say
    _tokenizer_files: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tokenizer_digest = compatibility.digest_of_tokenizer_files(self.settings)
        self._snapshots = Snapshots(self.trainer, self.settings)
        self._writers = self.ranks.for_thread(self.settings.distributed_timeout_minutes)
        if self.tokenizer and self.ranks.is_first:
            with tempfile.TemporaryDirectory() as aside:
                self.tokenizer.backend.save_pretrained(Path(aside, TOKENIZER_FOLDER))
                self._tokenizer_files = _files_in(Path(aside))

    def begin(self, at: Position, callbacks: dict[str, Any], seconds: dict[str, float], score: Record | None) -> None:
        """The save before must have been finished."""
        self.report.flush()  # a resumed run will not write these steps again
        self._require_equal_replicas(at.iteration)
        facts = self.architecture.facts | self._evidence()
        with tempfile.TemporaryDirectory() as aside, self.output.captured():
            snapshot = self._snapshots.take(megatron_files.begin_checkpoint(self.trainer, at.iteration, Path(aside)))
            small_files = _files_in(folders.folder_of(Path(aside), at.iteration)) | self._tokenizer_files
        small_files |= self.data.files() | self.report.files()
        metadata = CheckpointMetadata(
            iteration=at.iteration,
            loss=at.loss if at.loss is not None and math.isfinite(at.loss) else None,
            consumed_samples=at.samples,
            consumed_tokens=at.tokens,
            keywords=self.settings.as_keywords(),
            device="cuda" if self.device.is_gpu else "cpu",
            model=facts,
            tokenizer=self.tokenizer.identity if self.tokenizer else None,
            tokenizer_files=self._tokenizer_digest,
            data=self.data.position_after(at.samples),
            counters={"skipped_in_a_row": at.skipped_in_a_row, "kernels": self.kernels},
            run_id=self.ledger.id,
            callbacks=callbacks,
            seconds=seconds,
        )

        def before_publishing() -> None:
            self.report.sync()
            self._note(score)

        def write() -> list[str]:
            writer.write(snapshot, metadata, small_files, self.folder, self._writers, before_publishing)
            return self._prune()

        self._pending = at.iteration, _started(write, in_background=self.settings.async_save)

    @cached_property
    def _replicas(self) -> replicas.Replicas:
        """Not made with the saver, where one rank may raise while the others wait for its part."""
        return replicas.Replicas(self.trainer.models, self.ranks)

    def _require_equal_replicas(self, iteration: int) -> None:
        if not self._replicas.exist:
            return
        if not self.trainer.has_whole_weights:  # a second gather would overwrite a difference
            self.trainer.gather_weights()
        differences = self._replicas.differences()
        faults = [each for each in differences if not (self.device.is_gpu and each.may_be_rounding)]
        if faults:
            raise SharedTrainingError(replicas.not_saved(iteration, faults))
        if differences:
            self.report.log(f"Warning: {differences[0]}, by no more than rounding. The first rank's copy is saved.")

    def _evidence(self) -> dict[str, Any]:
        found = take_evidence(self.trainer, self.settings, self.ranks) if self.takes_evidence else None
        return {evidence.KEY: asdict(found)} if found else {}

    def is_written(self) -> bool:
        """Whether a save awaits `finish`, which would not have to wait for it."""
        return self._pending is not None and not self.ranks.any_has([not self._pending[1].done()])[0]

    def finish(self) -> Path | None:
        """Waits for the save under way, and returns its checkpoint. Raises what went wrong with it."""
        if self._pending is None:
            return None
        iteration, outcome = self._pending
        wait([outcome])
        self._pending, notes = None, outcome.result()
        self.ranks.barrier()  # rank 0 has pruned
        self.newest = folders.folder_of(self.folder, iteration)
        for line in (f"step {iteration}/{self.settings.train_iters}  saved {self.newest}", *notes):
            self.report.log(line)
        return self.newest

    def rank_newest(self, score: Record) -> None:
        """For a checkpoint that was validated only after it was saved."""
        if self.ranks.is_first:
            self._note(score)
        for line in self._prune():
            self.report.log(line)

    def close(self) -> None:
        """After an error in the training, a save that is under way is still worth having."""
        if self._pending and not self._pending[1].done():
            with suppress(OSError):
                self.report.log(f"Waiting for the checkpoint of step {self._pending[0]}, which is being written.")
            wait([self._pending[1]])

    def _note(self, score: Record | None) -> None:
        if score:
            self.ledger.note(score, self.data.identity_of(("valid", score["dataset"])))
            self.ledger.write(self.folder)

    def _prune(self) -> list[str]:
        s, notes = self.settings, []
        if self.ranks.is_first:
            for folder in list(retention.expendable(self.folder, self.ledger, s.keep_last, s.keep_best)):
                try:
                    folders.delete(folder)
                    notes.append(f"Deleted {folder}.")
                except OSError as error:
                    notes.append(f"Warning: {folder} could not be deleted: {error.strerror}.")
        return notes


def _files_in(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _started[T](work: Callable[[], T], *, in_background: bool) -> Future[T]:
    outcome: Future[T] = Future()

    def carry_out() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    if in_background:  # not an executor's thread, for which a failing process would wait at exit
        threading.Thread(target=carry_out, name="checkpoint writer", daemon=True).start()
    else:
        outcome.set_result(work())
    return outcome
