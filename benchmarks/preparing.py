"""`prepare`'s speed and memory: `python -m benchmarks.preparing`.

The text is the standard library's sources with words of its own mixed in, so that its vocabulary
keeps growing as real text's does, and a tokenizer's cache of words gains nothing from the repetition.
"""

import argparse
import filecmp
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import batched, cycle
from pathlib import Path

from pretrain_engine.data.demo_corpus import write_corpus

_MB = 10**6
_DOCUMENT = 4000  # characters
_TARGETS = {"tokenizers": 0.9, "gigatoken": 3.0}
_FLAT = 1.2  # the peak memory on the large input, against that on the small one


def _documents(folder: Path, size: int) -> Iterator[str]:
    write_corpus(folder / "sources.jsonl", folder / "unused.jsonl")
    sources = "".join(json.loads(line)["text"] for line in (folder / "sources.jsonl").read_text().splitlines())
    choose = random.Random(0)
    for _, start in zip(range(size // _DOCUMENT), cycle(range(0, len(sources) - _DOCUMENT, _DOCUMENT))):
        words = ("".join(choose.choices(string.ascii_lowercase, k=7)) for _ in range(5))
        yield " ".join([*words, sources[start : start + _DOCUMENT - 40]])


def _write(path: Path, size: int) -> Path:
    with path.open("w", encoding="utf-8") as file:
        for text in _documents(path.parent, size):
            file.write(json.dumps({"text": text}) + "\n" if path.suffix == ".jsonl" else text)
    return path


def _prepare(text: Path, tokenizer: str, encoder: str) -> tuple[float, float]:
    """The whole command's seconds, start-up included, and its peak memory in MiB."""
    command = [sys.executable, "-m", "pretrain_engine", "prepare", str(text), "--tokenizer", tokenizer, "--overwrite"]
    command += ["--output", str(text.with_name(encoder)), *["--no-gigatoken"] * (encoder == "tokenizers")]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("`prepare` failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def _in_memory(text: Path, tokenizer: str) -> float:
    from tokenizers import Tokenizer

    encoder = Tokenizer.from_file(str(Path(tokenizer, "tokenizer.json")))
    batches = [[json.loads(line)["text"] for line in lines] for lines in batched(text.read_text().splitlines(), 2000)]
    started = time.perf_counter()
    for batch in batches:
        encoder.encode_batch_fast(batch, add_special_tokens=False)
    return time.perf_counter() - started


def _speed(folder: Path, tokenizer: str, encoders: list[str], size: int, rounds: int) -> bool:
    text, is_met = _write(folder / "speed.jsonl", size), True
    seconds: dict[str, list[float]] = {name: [] for name in ("in memory", *encoders)}
    for _ in range(rounds):
        seconds["in memory"].append(_in_memory(text, tokenizer))
        for encoder in encoders:
            seconds[encoder].append(_prepare(text, tokenizer, encoder)[0])
    print(f"encode_batch_fast in memory: {size / _MB / statistics.median(seconds['in memory']):.1f} MB/s")
    for encoder in encoders:
        ratios = [theirs / ours for theirs, ours in zip(seconds["in memory"], seconds[encoder], strict=True)]
        ratio, speed = statistics.median(ratios), size / _MB / statistics.median(seconds[encoder])
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"prepare with {encoder}: {speed:.1f} MB/s, {ratio:.2f}x ({spread}); target {_TARGETS[encoder]}x")
        is_same = filecmp.cmp(folder / f"{encoder}.bin", folder / "tokenizers.bin", shallow=False)
        print("  the same ids" if is_same else "  OTHER IDS")
        is_met &= is_same and ratio >= _TARGETS[encoder]
    return is_met


def _memory(folder: Path, tokenizer: str, encoders: list[str], size: int) -> bool:
    is_met = True
    for suffix in (".jsonl", ".txt"):
        texts = [_write(folder / f"{each}{suffix}", each) for each in (size // 10, size)]
        for encoder in encoders:
            small, large = (_prepare(text, tokenizer, encoder)[1] for text in texts)
            print(
                f"one {suffix} with {encoder}: {small:.0f} MiB, and {large:.0f} MiB on ten times the text", flush=True
            )
            is_met &= large <= _FLAT * small
        for text in texts:
            text.unlink()
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("speed", "memory"), default="speed")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, help="200 for speed; 1000 for memory, against a tenth of it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=list(_TARGETS), help="for memory")
    options = parser.parse_args()
    encoders = [name for name in _TARGETS if find_spec(name) and options.only in (None, name)]
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), f"{name}/tokenizer"
        copy = (
            "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"
        )
        # In another process, since a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, "-c", copy, options.tokenizer, tokenizer], check=True)
        if options.what == "speed":
            is_met = _speed(folder, tokenizer, encoders, (options.megabytes or 200) * _MB, options.rounds)
        else:
            is_met = _memory(folder, tokenizer, encoders, (options.megabytes or 1000) * _MB)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
