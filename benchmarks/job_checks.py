"""The main job: whole runs on real text, which must learn, and must do so on the fast path."""

import math
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch

from benchmarks import demo_text, engine_runs, step_time
from benchmarks.check_results import Check, Finding
from benchmarks.device_checks import require_for
from benchmarks.kernel_checks import device, require
from pretrain_engine import PretrainEngine
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.cli import demo
from pretrain_engine.config.assignments import read_assignments
from pretrain_engine.data.demo_corpus import bigram_loss
from pretrain_engine.kernels import gemm

# The demo's model, in fewer and larger batches: the engine tunes no products as small as those of the demo's own.
DEMO = read_assignments(demo._KEYWORDS) | {
    "micro_batch_size": 48,
    "global_batch_size": 48,
    "train_iters": 240,
    "lr_warmup_iters": 20,
    "log_interval": 1,
    "transformer_impl": "local",
}
if device() == "cuda":
    WIDE = step_time.keywords_of("wide", 60) | {"lr_warmup_iters": 10}
else:
    WIDE = step_time.keywords_of("tiny", 16) | {
        "hidden_size": 256,
        "ffn_hidden_size": 1024,
        "micro_batch_size": 16,  # with those widths, just enough for tuning
        "global_batch_size": 16,
        "vocab_size": demo_text.VOCAB_SIZE,
        "lr": 2e-3,
        "bf16": True,
    }
# Guessing evenly among the tokenizer's tokens gives the logarithm. A model gets well below it only from the text.
_LEARNED = 0.9 * math.log(demo_text.VOCAB_SIZE)
_FP8_LOSS_GAP = 0.05
_LAST_STEPS = 5  # one batch's loss is noisy


@dataclass(frozen=True)
class _Run:
    steps: list[dict[str, Any]]
    saved: CheckpointMetadata
    peak_bytes: int | None  # of the GPU's tensors

    @property
    def last_loss(self) -> float:
        return float(mean(step["loss"] for step in self.steps[-_LAST_STEPS:]))

    def figures(self) -> dict[str, Any]:
        warm = self.steps[len(self.steps) // 2 :]  # the first steps compile
        return {
            "losses": [step["loss"] for step in self.steps],
            "tokens_per_second": median(step["tokens_per_second"] for step in warm),
            "mfu": median(step["mfu"] for step in warm) if warm[0]["mfu"] else None,
            "first_step_seconds": self.steps[0]["step_seconds"],
            "peak_bytes": self.peak_bytes,
            "kernels": self.saved.counters["kernels"],
        }

    def summary(self) -> str:
        figures = self.figures()
        speed = step_time.speed_in_words(figures["tokens_per_second"], figures["mfu"])
        return f"loss {self.steps[0]['loss']:.2f} to {self.last_loss:.2f}, {speed}, {_kernels_in_words(self.saved)}"


def _native_roles(saved: CheckpointMetadata) -> list[str]:
    return [role for role, method in saved.counters["kernels"]["gemms"].items() if method == gemm.NATIVE]


def _kernels_in_words(saved: CheckpointMetadata) -> str:
    kernels = saved.counters["kernels"]
    if kernels["on_gpu"]:
        return "compiled" if kernels["compiles"] else "not compiled"
    return f"C++ kernels in {len(_native_roles(saved))} of {len(kernels['gemms'])} roles"


def fast_path_problems(saved: CheckpointMetadata) -> list[str]:
    """By the checkpoint's record of what served, since a run falls back to plain kernels without an error."""
    kernels = saved.counters["kernels"]
    problems = [f"{kernel} failed its check at start-up" for kernel in kernels["rejected"]]
    if kernels["on_gpu"]:
        if not saved.keywords["bf16"]:
            problems.append("the run was not in BF16")
        if not kernels["compiles"]:
            problems.append("nothing was compiled, which needs a C compiler and Python's headers")
    elif not _native_roles(saved):  # only the tuning ever chooses them
        problems.append("no C++ kernel served, which needs a C++ compiler with OpenMP")
    return problems


def _train(folder: str, keywords: dict[str, Any], *providers: Any) -> _Run:
    torch.compiler.reset()  # after another model's shapes, torch would compile slower code that fits any shape
    on_gpu = device() == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    places: dict[str, Any] = {"save": f"{folder}/save", "tensorboard_dir": folder, "no_save_optim": True}
    result = PretrainEngine(*providers, **keywords | places | step_time.as_in_a_long_run()).run()
    saved = CheckpointMetadata.read(Path(str(result.checkpoint)))
    return _Run(engine_runs.records(folder), saved, torch.cuda.max_memory_allocated() if on_gpu else None)


def _tokens(split: str) -> np.ndarray:
    return np.fromfile(demo_text.prepared_folder() / f"{split}.bin", np.uint16)


def demo_model_learns(keywords: dict[str, Any]) -> Finding:
    """From token files, in the device's default precision. On held-out files it must beat a bigram model."""
    require((8, 0))
    text = demo_text.prepared_folder()
    data = {"tokenizer_model": text / "tokenizer", "data_path": text / "train", "valid_data_path": text / "valid"}
    with tempfile.TemporaryDirectory() as folder:
        run = _train(folder, keywords | data)
        held_out = engine_runs.records(folder, "valid")[-1]["loss"]
    baseline = bigram_loss(_tokens("train"), _tokens("valid"), demo_text.VOCAB_SIZE)
    problems = fast_path_problems(run.saved)
    if not held_out < baseline:
        problems.append("it is no better than a bigram model")
    summary = f"{run.summary()}; held out {held_out:.2f}, a bigram model {baseline:.2f}"
    return Finding(summary, run.figures() | {"held_out_loss": held_out, "bigram_loss": baseline}, problems)


@cache
def _wide_run(**more: Any) -> _Run:
    """The text uses only the first ids of a real vocabulary, and the head computes them all."""
    keywords = WIDE | more
    require_for(keywords)
    windows = torch.from_numpy(_tokens("train").astype(np.int64)).unfold(0, keywords["seq_length"] + 1, 64)
    samples = list(windows)
    with tempfile.TemporaryDirectory() as folder:
        own_data = {"tokenizer_type": "NullTokenizer", "dataloader_type": "cyclic"}  # which shuffles
        return _train(folder, keywords | own_data, lambda _: (samples, None, None))


def wide_model_learns(**more: Any) -> Finding:
    """With `more` keywords. In FP8 it must also end near the loss that it reaches in BF16."""
    run = _wide_run(**more)
    summary = run.summary()
    problems = fast_path_problems(run.saved)
    if not run.last_loss < _LEARNED:
        problems.append(f"the loss did not fall below {_LEARNED:.2f}")
    if more.pop("te_fp8", False):
        in_bf16 = _wide_run(**more)
        gain = run.figures()["tokens_per_second"] / in_bf16.figures()["tokens_per_second"]
        summary += f"; {gain:.2f}x the speed of BF16"
        if not abs(run.last_loss / in_bf16.last_loss - 1) <= _FP8_LOSS_GAP:
            problems.append(f"the loss is not within {_FP8_LOSS_GAP:.0%} of BF16's {in_bf16.last_loss:.2f}")
    return Finding(summary, run.figures(), problems)


CHECKS: dict[str, Check] = {
    "main: the demo's model on real text": partial(demo_model_learns, DEMO),
    "main: a wide model in BF16": wide_model_learns,
    "main: a wide model in FP8": partial(wide_model_learns, te_fp8=True),
}
TE_CHECKS: dict[str, Check] = {
    "TE: a wide model in BF16": partial(wide_model_learns, transformer_impl="transformer_engine"),
    "TE: a wide model in FP8": partial(wide_model_learns, transformer_impl="transformer_engine", te_fp8=True),
}
