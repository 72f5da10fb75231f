"""Each example's own keywords are checked as they stand, and then it runs with a few replaced."""

import math
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest

from benchmarks.engine_runs import records
from pretrain_engine import PretrainEngine
from tests.runs import ROOT


def run_example(name, **replaced):
    def scaled_down(*providers, **keywords):
        PretrainEngine(*providers, **keywords)
        return PretrainEngine(*providers, **keywords | replaced)

    with patch("pretrain_engine.PretrainEngine", scaled_down):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_every_example_has_a_test():
    names = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert {f"test_{name}" for name in names} <= globals().keys()


def test_llama(worlds, corpus):
    sizes = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128, "seq_length": 16, "tp": 2}
    run = {"global_batch_size": 2, "train_iters": 3, "tokenizer_model": corpus / "tokenizer"}
    worlds(2).run(run_example, "llama.py", **sizes, **run)
    assert [record["iteration"] for record in records("logs/log_0.txt")] == [1, 2, 3]
    log = Path("logs/log_0.txt/train.log").read_text()
    assert all(words in log for words in ("tp=2 with sp", "BF16", "'GPT2BPETokenizer' is not used"))
    assert Path("runs/llama/checkpoints/iter_0000003/tokenizer/tokenizer.json").exists()


def test_laptop(corpus):
    Path("runs/demo/data").mkdir(parents=True)
    Path("runs/demo/tokenizer").symlink_to(corpus / "tokenizer")
    for suffix in (".bin", ".idx"):
        Path(f"runs/demo/data/train{suffix}").symlink_to(corpus / f"a{suffix}")
        Path(f"runs/demo/data/valid{suffix}").symlink_to(corpus / f"held{suffix}")
    run_example("laptop.py", train_iters=10)
    assert records("runs/laptop/logs", "valid")[0]["loss"] < math.log(300) - 1


def test_custom_providers(worlds):
    short = {"train_iters": 3, "log_interval": 1, "save": None}
    run_example("custom_providers.py", **short, tensorboard_dir="one")
    losses = [record["loss"] for record in records("one")]
    assert [record["bits_per_byte"] * math.log(2) for record in records("one")] == pytest.approx(losses)
    for name in ("tp", "pp", "cp"):
        worlds(2).run(run_example, "custom_providers.py", **short, **{name: 2}, tensorboard_dir=name)
        assert [record["loss"] for record in records(name)] == pytest.approx(losses, rel=1e-5)
