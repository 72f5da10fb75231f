import json
import shutil
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pretrain_engine.checkpoints import folders
from pretrain_engine.data.bpe import train_tokenizer
from tests.runs import NO_TOKENIZER, metric, refusal, run, stored

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
MOE = {"num_experts": 4, "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}


@pytest.fixture
def keywords(on_text, corpus):
    return on_text | {"data_path": {corpus / "a": 0.7, corpus / "held": 0.3}, "train_iters": 6}


@pytest.mark.parametrize(
    ("processes", "more"),
    [
        (1, {}),
        (1, {"bf16": True, "use_distributed_optimizer": False}),
        (1, {"optimizer": "sgd"}),
        (2, {"bf16": True}),
        (2, {"tp": 2, "fp16": True, "loss_scale_window": 2}),
        (2, {"pp": 2, "untie_embeddings_and_output_weights": False}),
        (2, MOE | {"ep": 2, "bf16": True}),
    ],
)
def test_resume_on_the_same_layout_is_exact(worlds, keywords, processes, more):
    keywords |= DROPOUT | more
    world = worlds(processes)
    whole = world.run(run, "whole", keywords)[0]
    assert world.run(run, "broken", keywords, exit_interval=3)[0].iteration == 3
    broken = world.run(run, "broken", keywords)[0]
    for key in ("iteration", "loss", "grad_norm", "lr", "consumed_tokens"):
        assert metric("broken", key) == metric("whole", key)
    torch.testing.assert_close(stored(broken.checkpoint), stored(whole.checkpoint), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            {},
            [
                (2, {}),
                (2, {"tp": 2}),
                (2, {"pp": 2}),
                (1, {"use_distributed_optimizer": False}),
                (1, {"micro_batch_size": 4}),
            ],
        ),
        ({"vocab_size": 301}, [(2, {"tp": 2}), (1, {}), (2, {"tp": 2})]),
        (MOE, [(1, {}), (2, {"ep": 2}), (1, {"moe_grouped_gemm": False}), (2, {"tp": 2})]),
    ],
)
def test_each_part_of_a_run_may_have_another_layout(worlds, keywords, model, layouts):
    keywords |= model | {"train_iters": 2 * len(layouts), "lr": 1e-3}
    run("whole", keywords, save=None)
    for processes, layout in layouts:
        worlds(processes).run(run, "broken", keywords | layout, exit_interval=2)
    for key in ("loss", "grad_norm"):
        assert metric("broken", key) == pytest.approx(metric("whole", key), rel=1e-5)


def test_a_finished_run_does_nothing_and_goes_on_when_lengthened(keywords):
    run("whole", keywords)
    first = run("parts", keywords, train_iters=3)
    assert run("parts", keywords, train_iters=3) == first
    run("parts", keywords)
    assert metric("parts") == metric("whole")


def test_another_global_batch_size_goes_on_with_the_next_sample():
    asked = []

    class Noting(list):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    data = Noting([[1] * 17] * 40)
    keywords = NO_TOKENIZER | {
        "train_valid_test_datasets_provider": lambda _: (data, None, None),
        "dataloader_type": "single",
    }
    run(".", keywords, exit_interval=2)
    run(".", keywords, global_batch_size=4)
    assert asked == list(range(24))


def test_changed_keywords_take_effect_and_are_listed(keywords, capsys):
    run("same", keywords, exit_interval=3)
    for name in ("rate", "beta"):
        shutil.copytree("same", name)
    run("same", keywords)
    run("rate", keywords, lr=6e-3, min_lr=2e-5)
    run("beta", keywords, adam_beta2=0.5)
    assert metric("rate", "lr")[3:] == pytest.approx([2 * rate for rate in metric("same", "lr")[3:]])
    assert metric("beta")[:4] == metric("same")[:4]
    assert metric("beta")[4] != metric("same")[4]
    assert "lr 0.003 -> 0.006" in capsys.readouterr().out


def test_without_the_optimizer_the_weights_and_the_position_go_on(keywords, capsys):
    run("whole", keywords, save=None)
    first = run("parts", keywords, exit_interval=3, no_save_optim=True)
    run("parts", keywords)
    assert not any(key.startswith("optimizer") for key in stored(first.checkpoint))
    assert (metric("parts")[:4], metric("parts", "lr")) == (metric("whole")[:4], metric("whole", "lr"))
    assert "starts fresh" in capsys.readouterr().out


def test_another_model_tokenizer_or_data_is_refused_by_name(keywords, corpus):
    run(".", keywords, exit_interval=2)
    train_tokenizer(["other words altogether"], 300, Path("other"))
    assert "hidden_size=64, but save/iter_0000002 was trained with hidden_size=32" in refusal(
        ".", keywords, hidden_size=64
    )
    assert "linear_qkv.weight is (2, 96, 32) in the model" in refusal(".", keywords, attention_output_gate=True)
    assert "The tokenizer other is not the one" in refusal(".", keywords, tokenizer_model="other")
    assert f"is now {corpus / 'b'}" in refusal(".", keywords, data_path=corpus / "b")
    assert "seed=7 gives other samples" in refusal(".", keywords, seed=7)
    assert "Give the folder that holds it" in refusal(".", keywords, save="save/iter_0000002")
    assert run(".", keywords, data_path=corpus / "b", allow_data_change=True, kv_channels=8).iteration == 6


def test_a_save_that_fails_is_invisible_and_its_steps_stand_once(keywords, monkeypatch):
    run("whole", keywords, save=None)
    run(".", keywords, exit_interval=2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(folders, "publish", lambda *_: 1 / 0)
        run(".", keywords, save_interval=4)
    assert (metric(".", "iteration"), folders.newest(Path("save")).name) == ([1, 2, 3, 4], "iter_0000002")
    with open("logs/metrics.jsonl", "a") as file:
        file.write('{"kind": "train", "iter')
    run(".", keywords)
    assert metric(".") == metric("whole")
    assert [event.step for event in EventAccumulator("logs").Reload().Scalars("train/loss")] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
    assert not Path("save/.incomplete").exists()


def test_a_checkpoint_that_cannot_be_used_is_an_error_and_is_left_alone(keywords):
    folder = run(".", keywords, exit_interval=2).checkpoint
    next(folder.glob("*.distcp")).write_bytes(b"")
    assert "cannot be read" in refusal(".", keywords)
    description = folder / "pretrain_engine.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format_version": 99}))
    assert "Upgrade pretrain-engine" in refusal(".", keywords)
    description.unlink()
    assert "this engine did not write it" in refusal(".", keywords)
    assert (folder / ".metadata").exists()
