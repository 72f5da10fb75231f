import json
from pathlib import Path

import pytest

from pretrain_engine.config.resolve import resolve
from pretrain_engine.hf.export import export
from tests.runs import NO_TOKENIZER, metric, run

FAST = {name: value for name, value in NO_TOKENIZER.items() if "lr" not in name} | {"training_preset": "fast"}


def test_it_follows_the_width_and_the_length():
    s = resolve(FAST | {"hidden_size": 512, "train_iters": 1000})
    assert (s.optimizer, s.lr, s.min_lr, s.value("qk_layernorm")) == ("muon", 0.006, 0, True)
    assert (s.lr_warmup_iters, s.lr_decay_iters, s.value("lr_wsd_decay_iters")) == (10, 1000, 500)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"optimizer": "sgd", "lr_decay_style": "cosine"}, {"muon_momentum": None, "lr_wsd_decay_iters": None}),
        ({"normalization": "LayerNorm"}, {"qk_layernorm": False, "optimizer": "muon"}),
        ({"preset": "llama3-8b"}, {"qk_layernorm": False, "lr": 0.024, "lr_decay_style": "WSD"}),
    ],
)
def test_keywords_and_a_presets_model_come_first(keywords, expected):
    s = resolve(FAST | keywords)
    assert {name: s.value(name) for name in expected} == expected


def test_its_run_resumes_branches_and_exports():
    run("whole", FAST, save=None)
    run(".", FAST, exit_interval=2)
    run("branch", FAST, load="save", muon_momentum=0.85, save=None)
    result = run(".", FAST)
    assert metric(".") == metric("whole") == metric("whole")[:2] + metric("branch")
    export(result.checkpoint, Path("model"))
    assert json.loads(Path("model/config.json").read_text())["model_type"] == "qwen3"
