import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch

from pretrain_engine.kernels import gemm, tuning
from tests.runs import NO_TOKENIZER, metric, python, run

KEYWORDS = NO_TOKENIZER | {"hidden_size": 256, "ffn_hidden_size": 512, "vocab_size": 2048, "num_layers": 1}


def chosen(result):
    return json.loads((result.checkpoint / "pretrain_engine.json").read_text())["counters"]["kernels"]["gemms"]


@pytest.mark.slow
def test_the_fastest_is_cached_for_the_machine_and_kept_by_the_run(monkeypatch, tmp_path):
    def slowed(function):
        return lambda *arguments: (time.sleep(0.01 * (slow in gemm.active().methods.values())), function(*arguments))[1]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "_WORTH_TIMING", 0)
    monkeypatch.setattr(tuning, "_BUSY_SHARE", 1e9)  # other tests may be running
    monkeypatch.setattr(tuning, "_products", slowed(tuning._products))
    slow = gemm.TORCH
    first = chosen(run("whole", KEYWORDS))
    assert first["layer forward"] != gemm.TORCH

    slow = first["layer forward"]
    assert chosen(run(".", KEYWORDS, exit_interval=2)) == first
    shutil.rmtree("cache")
    assert chosen(run(".", KEYWORDS)) == first
    assert metric(".") == metric("whole")
    assert chosen(run("new", KEYWORDS))["layer forward"] != slow
    assert metric("new") == pytest.approx(metric("whole"), rel=1e-5)

    shutil.rmtree("cache")
    assert chosen(run("untuned", KEYWORDS, gemm_tuning=False, train_iters=1)) == gemm.by_rule()
    assert not list(Path("cache").glob("*/gemms"))


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the system does not tell of waiting")
def test_a_choice_made_on_a_busy_machine_is_not_cached(monkeypatch, tmp_path):
    def measure():
        deadline = time.monotonic() + 0.5
        while time.monotonic() < deadline:
            torch.ones(512, 512) @ torch.ones(512, 512)
        return {"layer forward": gemm.TORCH}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    spin = ["timeout", "20", "sh", "-c", "while :; do :; done"]
    others = [subprocess.Popen(spin) for _ in range(2 * len(os.sched_getaffinity(0)))]
    try:
        assert tuning._cached(["busy"], measure) == measure()
    finally:
        for other in others:
            other.terminate()
            other.wait()
    assert not list(Path("cache").rglob("*.json"))


FAULTS = """
import resource, sys
from pretrain_engine.runtime.megatron_compat.allocator import reuse_freed_memory
if sys.argv[1] == "on":
    reuse_freed_memory()
for _ in range(3):
    before = resource.getrusage(0).ru_minflt
    activations = [b"x" * 2**22 for _ in range(20)]
    del activations
print(resource.getrusage(0).ru_minflt - before)
"""


def test_freed_memory_is_not_faulted_in_again():
    with_it, without = (int(python("-c", FAULTS, state).stdout) for state in ("on", "off"))
    assert with_it < without / 4
