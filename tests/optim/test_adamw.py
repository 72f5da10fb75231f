import pytest

from pretrain_engine import ConfigError, PretrainEngine
from pretrain_engine.kernels import piecewise_adamw
from tests.runs import NO_TOKENIZER, metric, run


def test_offloading_changes_nothing_and_may_start_or_end_at_a_resume(monkeypatch):
    monkeypatch.setattr(piecewise_adamw, "_PASSING", 1024)
    keywords = NO_TOKENIZER | {"bf16": True, "train_iters": 6}
    run("resident", keywords)
    for offloads in (False, True, False):
        run(".", keywords, optimizer_cpu_offload=offloads, exit_interval=2)
    assert metric(".") == metric("resident")


def test_only_adamw_is_offloaded():
    with pytest.raises(ConfigError, match="optimizer_cpu_offload=True is for AdamW"):
        PretrainEngine(**NO_TOKENIZER, optimizer="muon", optimizer_cpu_offload=True)
