"""A run's records: making a step's, and writing them as `metrics.jsonl` and as TensorBoard events."""

import json
import math
import os
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.sizing import ModelShape
from pretrain_engine.runtime.files import replace_text
from pretrain_engine.runtime.trainer import Step
from pretrain_engine.training.position import Position

type Record = dict[str, Any]


@dataclass(frozen=True)
class TrainRecords:
    settings: Settings
    shape: ModelShape
    devices: int
    peak_tflops: float | None

    def of(self, at: Position, step: Step, length: int, seconds: float) -> Record:
        tokens_per_second = self.settings.global_batch_size * length / seconds
        tflops = tokens_per_second * self.shape.flops_per_token(length) / self.devices / 1e12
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


def scalars(record: Record) -> dict[str, float]:
    """The record's numbers, by the names of their curves."""
    kind = record["kind"]
    name = record["dataset"] if kind in ("valid", "test") else kind
    section = kind if name == kind else f"{kind}/{name}"
    return {
        key if kind == "callback" and "/" in key else f"{section}/{key}": float(value)
        for key, value in record.items()
        if key != "iteration" and isinstance(value, int | float)
    }


class MetricsFiles:
    """Continues the files from `iteration`. Records of later steps, lost with a killed run, are dropped."""

    def __init__(self, folder: Path, iteration: int, *, resumes: bool) -> None:
        path = folder / "metrics.jsonl"
        if path.exists() and not resumes:  # another run's, which stay readable under another name
            path.rename(next(kept for n in count(1) if not (kept := folder / f"metrics.{n}.jsonl").exists()))
        elif path.exists():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
            replace_text(path, "".join(f"{line}\n" for line in lines if _iteration_of(line) <= iteration))
        self._lines = path.open("a", encoding="utf-8", buffering=1)
        self._events = SummaryWriter(str(folder), purge_step=iteration + 1, flush_secs=10)

    def write(self, record: Record) -> None:
        self._lines.write(json.dumps(for_json(record)) + "\n")
        for name, value in scalars(record).items():
            self._events.add_scalar(name, value, record["iteration"])

    def show(self, name: str, text: str, iteration: int) -> None:
        """Indented, so that TensorBoard's Markdown takes all of it as it stands."""
        self._events.add_text(name, "".join(f"    {line}\n" for line in text.splitlines()), iteration)

    def flush(self) -> None:
        self._events.flush()

    def sync(self) -> None:
        os.fsync(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        self._events.close()


def _iteration_of(line: str) -> float:
    try:
        return int(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):
        return math.inf  # a line that a kill cut short


def for_json(record: Record) -> Record:
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in record.items()}
