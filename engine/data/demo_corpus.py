"""The demo's text, which every machine has, and the baseline that its model has to beat."""

import json
import sysconfig
import tokenize
from pathlib import Path

import numpy as np

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.runtime.files import replace_text

# Tests, tables and other people's packages, which some installations have and some lack.
_LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "encodings",
    "pydoc_data",
}
_HELD_OUT_EVERY = 40


def write_corpus(train: Path, valid: Path) -> tuple[int, int]:
    """Writes the standard library's sources as JSONL, with some whole files held out. Returns the counts."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for folder, folders, names in root.walk():
        folders[:] = [name for name in folders if name not in _LEFT_OUT and not name.startswith("config-")]
        paths += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    lines: dict[Path, list[str]] = {train: [], valid: []}
    for number, path in enumerate(sorted(paths), 1):
        with tokenize.open(path) as source:
            text = source.read()
            if text.strip():
                lines[train if number % _HELD_OUT_EVERY else valid].append(json.dumps({"text": text}) + "\n")
    if not lines[valid]:
        raise ConfigError(
            Problem(f"{root} holds too few .py files for the demo.", "Use a Python that has its sources.")
        )
    for target, content in lines.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_text(target, "".join(content))
    return len(lines[train]), len(lines[valid])


def bigram_loss(train: np.ndarray, valid: np.ndarray, vocab_size: int, discount: float = 0.75) -> float:
    """The loss on `valid`, in nats a token, of an interpolated Kneser-Ney bigram model of `train`."""
    pairs = train[:-1].astype(np.int64) * vocab_size + train[1:]
    counts = np.bincount(pairs, minlength=vocab_size**2).reshape(vocab_size, vocab_size)
    seen = counts > 0
    novelty = (seen.sum(0) + 1) / (seen.sum() + vocab_size)  # how many contexts a token follows
    before = valid[:-1]
    after = valid[1:]
    totals = counts.sum(1)[before]
    mass = np.maximum(counts[before, after] - discount, 0) + discount * seen.sum(1)[before] * novelty[after]
    return float(-np.log(np.where(totals > 0, mass / np.maximum(totals, 1), novelty[after])).mean())
