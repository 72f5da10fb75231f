"""The engine on the same keywords and samples that the references take."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pretrain_engine import PretrainEngine


def random_samples(keywords: dict[str, Any], ids: int | None = None) -> list[torch.Tensor]:
    """A whole run's samples. With fewer `ids` than the vocabulary has, there is something to learn."""
    shape = (keywords["train_iters"] * keywords["global_batch_size"], keywords["seq_length"] + 1)
    return list(torch.randint(ids or keywords["vocab_size"], shape, generator=torch.Generator().manual_seed(0)))


def records(folder: str | Path, kind: str = "train") -> list[dict[str, Any]]:
    lines = Path(folder, "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def train(keywords: dict[str, Any], samples: Sequence[torch.Tensor]) -> list[dict[str, Any]]:
    """Trains on the samples in order, in one process. Returns each step's measurements."""
    with tempfile.TemporaryDirectory() as logs:
        fixed: dict[str, Any] = {
            "tokenizer_type": "NullTokenizer",
            "dataloader_type": "single",
            "tensorboard_dir": logs,
        }
        PretrainEngine(lambda _: (samples, None, None), **fixed | keywords).run()
        return records(logs)
