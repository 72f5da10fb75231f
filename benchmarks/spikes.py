"""Plants junk in the demo's text, and measures how much of the harm each `on_spike` undoes.

python -m benchmarks.spikes [--seeds 3] [--clean-steps 5000] [--text TRAIN VALID]
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

import torch

from benchmarks import demo_text
from benchmarks.engine_runs import records
from benchmarks.worlds import set_imports_aside
from pretrain_engine import PretrainEngine
from pretrain_engine.data.bpe import train_tokenizer
from pretrain_engine.data.text.corpus import Corpus
from pretrain_engine.providers import gpt_dataset_provider

TARGET = 0.8
STEPS = 400
_BATCH = 16
_KEYWORDS: dict[str, Any] = {
    "num_layers": 2,
    "hidden_size": 64,
    "ffn_hidden_size": 192,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "seq_length": 64,
    "max_position_embeddings": 64,
    "micro_batch_size": _BATCH,
    "global_batch_size": _BATCH,
    "lr": 4e-3,
    "min_lr": 4e-4,
    "lr_warmup_iters": 20,
    "lr_decay_iters": None,
    "adam_beta2": 0.95,
    "save_interval": 50,
    "keep_last": 1,
    "eval_iters": 30,
    "gemm_tuning": False,
}

type Spoiler = Callable[[torch.Tensor, torch.Generator], torch.Tensor]  # of one sample's ids


def _random_tokens(ids: torch.Tensor, chance: torch.Generator) -> torch.Tensor:
    return torch.randint(demo_text.VOCAB_SIZE, ids.shape, generator=chance)


def _shuffled(ids: torch.Tensor, chance: torch.Generator) -> torch.Tensor:
    return ids[torch.randperm(len(ids), generator=chance)]


def _one_token(ids: torch.Tensor, _chance: torch.Generator) -> torch.Tensor:
    return torch.full_like(ids, 300)


def _one_phrase(ids: torch.Tensor, _chance: torch.Generator) -> torch.Tensor:
    return (300 + 7 * torch.arange(5)).repeat(len(ids))[: len(ids)]


@dataclass(frozen=True)
class Junk:
    name: str
    spoil: Spoiler
    steps: range


KINDS = [
    Junk("random tokens", _random_tokens, range(331, 351)),
    Junk("shuffled text", _shuffled, range(331, 371)),
    Junk("one token", _one_token, range(346, 351)),
    Junk("one phrase", _one_phrase, range(291, 361)),
]


class _Spoilt:
    def __init__(self, samples: Any, junk: Junk | None) -> None:
        self._samples = samples
        self._junk = junk

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, position: int) -> torch.Tensor:
        sample = self._samples[position]
        ids = torch.cat([sample["tokens"], sample["labels"][-1:]])
        if self._junk and position // _BATCH + 1 in self._junk.steps:
            return self._junk.spoil(ids, torch.Generator().manual_seed(position))
        return ids


@dataclass(frozen=True)
class Outcome:
    held_out_loss: float
    spikes: list[dict[str, Any]]
    left_out: int


def train(keywords: dict[str, Any], junk: Junk | None = None) -> Outcome:
    def datasets(counts: Sequence[int]) -> tuple[Any, Any, None]:
        samples, valid, _ = gpt_dataset_provider(counts)
        return _Spoilt(samples, junk), valid, None

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        logs = Path(folder, "logs")
        places = {"save": Path(folder, "save"), "tensorboard_dir": logs}
        PretrainEngine(datasets, dataloader_type="single", **_KEYWORDS | places | keywords).run()
        left_out = sum(bool(record.get("skipped")) for record in records(logs))
        return Outcome(records(logs, "valid")[-1]["loss"], records(logs, "spike"), left_out)


def _data_of(text: list[str] | None, scratch: Path) -> dict[str, Any]:
    if not text:
        folder = demo_text.prepared_folder()
        return {
            "tokenizer_model": folder / "tokenizer",
            "data_path": folder / "train",
            "valid_data_path": folder / "valid",
        }
    train_tokenizer(Corpus.find(text[:1]), demo_text.VOCAB_SIZE, scratch / "tokenizer")
    return {
        "tokenizer_model": scratch / "tokenizer",
        "data_path": text[0],
        "valid_data_path": text[1],
        "data_cache_path": scratch,
    }


def _regained(data: dict[str, Any], seeds: int) -> list[float]:
    """For each kind, the share of the held-out loss that the unguarded runs lose which "rollback" wins back."""
    runs = [data | {"train_iters": STEPS, "seed": seed} for seed in range(1, seeds + 1)]
    clean = statistics.mean(train(run).held_out_loss for run in runs)
    print(f"{'junk':<15}{'steps':>6}{'clean':>8}{'warn':>8}{'rollback':>10}{'regained':>10}{'left out':>10}")
    shares = []
    for junk in KINDS:
        unguarded = statistics.mean(train(run, junk).held_out_loss for run in runs)
        outcomes = [train(run | {"on_spike": "rollback"}, junk) for run in runs]
        guarded = statistics.mean(each.held_out_loss for each in outcomes)
        shares.append((unguarded - guarded) / (unguarded - clean))
        left_out = statistics.mean(each.left_out for each in outcomes)
        figures = f"{clean:>8.3f}{unguarded:>8.3f}{guarded:>10.3f}{shares[-1]:>10.0%}{left_out:>10.0f}"
        print(f"{junk.name:<15}{len(junk.steps):>6}{figures}", flush=True)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--clean-steps", type=int, default=5000)
    parser.add_argument("--text", nargs=2, metavar=("TRAIN", "VALID"), help="in place of the demo's")
    options = parser.parse_args()
    set_imports_aside()
    with tempfile.TemporaryDirectory() as scratch:
        data = _data_of(options.text, Path(scratch))
        shares = _regained(data, options.seeds) if options.seeds else []
        alarms = []
        if options.clean_steps:
            alarms = train(data | {"train_iters": options.clean_steps, "save_interval": 1000}).spikes
            print(f"{len(alarms)} alarms in {options.clean_steps:,} clean steps")
    for alarm in alarms:
        print(f"  step {alarm['iteration']}: {alarm['cause']}")
    sys.exit(bool(alarms) or min(shares, default=1) < TARGET)


if __name__ == "__main__":
    main()
