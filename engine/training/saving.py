"""Saves the run: Megatron writes its files aside, we add the description, and one rename publishes."""

from dataclasses import dataclass
from pathlib import Path

from pretrain_engine.checkpoints import folders
from pretrain_engine.checkpoints.description import TOKENIZER_FOLDER, Description
from pretrain_engine.checkpoints.restore import counters
from pretrain_engine.config.keywords import Settings
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime import megatron_files
from pretrain_engine.runtime.device import Device
from pretrain_engine.runtime.output import MegatronOutput
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.trainer import Trainer
from pretrain_engine.training.architecture import Architecture
from pretrain_engine.training.datasets import RunData


@dataclass
class Position:
    """How far the run has come."""

    iteration: int = 0
    samples: int = 0
    tokens: int = 0
    loss: float | None = None


@dataclass(frozen=True)
class Saver:
    folder: Path
    settings: Settings
    device: Device
    ranks: Ranks
    output: MegatronOutput
    trainer: Trainer
    data: RunData
    architecture: Architecture
    tokenizer: Tokenizer | None

    def save(self, at: Position) -> Path:
        """Every rank must call it."""
        staged = folders.folder_of(folders.staging_of(self.folder), at.iteration)
        if self.ranks.is_first:
            folders.clear_staging(self.folder)
            staged.mkdir(parents=True)
        self.ranks.barrier()
        with self.output.captured():
            megatron_files.write_checkpoint(self.trainer, at.iteration, staged.parent)
        everyones = self.ranks.gather(counters(self.trainer, self.settings.global_batch_size))
        description = Description(
            iteration=at.iteration,
            loss=at.loss,
            consumed_samples=at.samples,
            consumed_tokens=at.tokens,
            keywords=self.settings.as_keywords(),
            device="cuda" if self.device.is_gpu else "cpu",
            model=self.architecture.facts,
            tokenizer=self.tokenizer.identity if self.tokenizer else None,
            data=self.data.position_after(at.samples),
            counters=max(everyones, key=lambda theirs: theirs["optimizer_steps"]),
        )
        if self.ranks.is_first:
            if self.tokenizer:
                self.tokenizer.backend.save_pretrained(staged / TOKENIZER_FOLDER)
            description.write(staged)
            folders.publish(self.folder, at.iteration)
        self.ranks.barrier()
        return folders.folder_of(self.folder, at.iteration)
