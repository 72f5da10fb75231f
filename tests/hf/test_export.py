from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pretrain_engine import ConfigError
from pretrain_engine.hf.export import export
from pretrain_engine.hf.generate import generate
from pretrain_engine.providers import gpt_forward_step, gpt_model_provider
from tests.runs import NO_TOKENIZER, run

IDS = torch.randint(300, (2, 16), generator=torch.Generator().manual_seed(0))


def logits_after(keywords):
    """Megatron's own logits from the checkpoint, taken in the first forward pass of a resumed run."""
    seen = []

    def forward_step(data_iterator, model):
        with torch.no_grad():
            seen.append(model(IDS, torch.arange(16).expand(2, 16), None))
        return gpt_forward_step(data_iterator, model)

    run(".", keywords, train_iters=5, forward_step=forward_step)
    return seen[0][..., :300]


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ({}, {"tp": 2}),
        ({"untie_embeddings_and_output_weights": False, "norm_epsilon": 1e-3, "rotary_base": 500}, {"pp": 2}),
        (
            {
                "disable_bias_linear": False,
                "kv_channels": 16,
                "use_rope_scaling": True,
                "rope_scaling_factor": 32,
            },
            {},
        ),
        ({"rotary_seq_len_interpolation_factor": 2}, {}),
    ],
)
def test_transformers_gives_our_logits(worlds, on_text, model, layout):
    keywords = on_text | model | {"lr": 2e-2, "init_method_std": 0.1}
    export(worlds(2).run(run, ".", keywords | layout)[0].checkpoint, Path("model"))
    exported, report = AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not any(report.values())
    assert exported.config.tie_word_embeddings == ("untie_embeddings_and_output_weights" in model)
    torch.testing.assert_close(exported(IDS).logits, logits_after(keywords), atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained("model").eos_token_id == exported.generation_config.eos_token_id == 0


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def with_own_module(pre_process, post_process):
    model = gpt_model_provider(pre_process, post_process)
    model.embedding.embedding_dropout = Doubling()
    return model


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        (
            {"normalization": "LayerNorm", "rotary_percent": 0.5},
            "normalization='LayerNorm', rotary_percent=0.5",
        ),
        ({"model_provider": with_own_module}, "Doubling"),
    ],
)
def test_a_model_that_is_no_llama_is_refused_by_name(keywords, words):
    with pytest.raises(ConfigError, match=words):
        export(run(".", NO_TOKENIZER | keywords).checkpoint, Path("model"))
    assert not Path("model").exists()


def test_export_overwrites_only_when_asked_and_generation_is_greedy_or_seeded(on_text):
    checkpoint = run(".", on_text, train_iters=10, lr=2e-2).checkpoint
    Path("model").mkdir()
    Path("model/notes").write_text("mine")
    with pytest.raises(ConfigError, match="--overwrite"):
        export(checkpoint, Path("model"))
    export(checkpoint, Path("model"), overwrite=True)
    assert Path("model/notes").read_text() == "mine"

    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")
    ids = tokenizer.encode("the cat")
    for _ in range(5):
        if ids[-1] != tokenizer.eos_token_id:
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))

    def sample(source, temperature=1.0, seed=0, prompt="the cat"):
        return generate(source, prompt, max_new_tokens=5, temperature=temperature, top_p=1.0, seed=seed)

    for source in ("save", str(checkpoint), "model"):
        assert sample(source, temperature=0) == tokenizer.decode(ids, skip_special_tokens=True)
    assert sample("model") == sample("model") != sample("model", seed=1)
    with pytest.raises(ConfigError, match="the model's context is 16"):
        sample("model", prompt="the cat " * 20)
    with pytest.raises(ConfigError, match="holds no checkpoint"):
        sample("logs")
