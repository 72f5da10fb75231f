"""Named architectures, each with its tokenizer and training defaults. A released preset never changes its model."""

from dataclasses import dataclass, field
from math import gcd
from typing import Any

type Keywords = dict[str, Any]

_LONGEST_WARM_UP = 2000


@dataclass(frozen=True)
class Preset:
    model: Keywords
    tokenizer: str
    seq_length: int
    lr: float
    training: Keywords = field(default_factory=dict)

    def architecture(self, given: Keywords) -> Keywords:
        """The model's keywords, fitted to the `given` ones, which may scale it down."""
        model: Keywords = self.model | {"tokenizer_model": self.tokenizer, "seq_length": self.seq_length}
        if "tokenizer_model" in given:  # the vocabulary follows the tokenizer
            del model["vocab_size"]
        heads = (model | given)["num_attention_heads"]
        groups = model["num_query_groups"]
        is_grouped = groups < model["num_attention_heads"] and given.get("group_query_attention", True)
        model["num_query_groups"] = gcd(heads, groups) if is_grouped else heads
        if "num_experts" in model:
            model["moe_router_topk"] = min(model["moe_router_topk"], (model | given)["num_experts"])
        if "moe_shared_expert_intermediate_size" in model and "moe_ffn_hidden_size" in given:
            model["moe_shared_expert_intermediate_size"] = given["moe_ffn_hidden_size"]
        layers = given.get("num_layers")
        if "moe_layer_freq" in model and layers:
            dense = min(model["moe_layer_freq"].count(0), layers - 1)
            model["moe_layer_freq"] = [0] * dense + [1] * (layers - dense)
        if model.get("position_embedding_type") == "learned_absolute":
            model["max_position_embeddings"] = max(model["max_position_embeddings"], given.get("seq_length", 0))
        return model

    def defaults(self, given: Keywords) -> Keywords:
        """How to train it."""
        lr = ({"lr": max(self.lr, given.get("min_lr", 0))} | given)["lr"]
        defaults = {"lr": lr, "min_lr": lr / 10, "lr_decay_iters": None, "adam_beta2": 0.95} | self.training
        steps = given.get("lr_decay_iters") or given.get("train_iters", 0)
        if "lr_warmup_fraction" not in given:
            defaults["lr_warmup_iters"] = min(_LONGEST_WARM_UP, steps // 20)
        return defaults


def _shape(layers: int, hidden: int, ffn: int, heads: int, groups: int, vocabulary: int, context: int) -> Keywords:
    return {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


_TIED = {"untie_embeddings_and_output_weights": False}
_GPT = _TIED | {
    "position_embedding_type": "learned_absolute",
    "normalization": "LayerNorm",
    "swiglu": False,
    "disable_bias_linear": False,
}
_LLAMA3 = {"rotary_base": 500_000}
_BAICHUAN2 = {"layernorm_epsilon": 1e-6, "normalize_output_layer": True}
_QWEN3 = {"kv_channels": 128, "qk_layernorm": True, "rotary_base": 1_000_000, "layernorm_epsilon": 1e-6}
_GLM = {
    "kv_channels": 128,
    "qk_layernorm": True,
    "add_qkv_bias": True,
    "rotary_base": 1_000_000,
    "rotary_percent": 0.5,
    "num_experts": 160,
    "moe_router_topk": 8,
    "moe_ffn_hidden_size": 1536,
    "moe_shared_expert_intermediate_size": 1536,
    "moe_layer_freq": [0] * 3 + [1] * 89,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 2.5,
}


def _balanced_by(loss: str, weight: float) -> Keywords:
    return {"moe_router_load_balancing_type": loss, "moe_aux_loss_coeff": weight, "moe_router_dtype": "fp32"}


PRESETS = {
    "gpt2": Preset(
        _shape(12, 768, 3072, 12, 12, 50257, 1024) | _GPT | {"openai_gelu": True}, "openai-community/gpt2", 1024, 6e-4
    ),
    "cerebras-gpt-111m": Preset(
        _shape(10, 768, 3072, 12, 12, 50257, 2048) | _GPT,
        "openai-community/gpt2",
        2048,
        6e-4,
        {"lr_decay_style": "linear"},
    ),
    "llama2-7b": Preset(_shape(32, 4096, 11008, 32, 32, 32000, 4096), "meta-llama/Llama-2-7b-hf", 4096, 3e-4),
    "llama3-8b": Preset(
        _shape(32, 4096, 14336, 32, 8, 128256, 8192) | _LLAMA3, "meta-llama/Meta-Llama-3-8B", 8192, 3e-4
    ),
    "llama3-70b": Preset(
        _shape(80, 8192, 28672, 64, 8, 128256, 8192) | _LLAMA3, "meta-llama/Meta-Llama-3-70B", 8192, 1.5e-4
    ),
    "llama3.2-1b": Preset(
        _shape(16, 2048, 8192, 32, 8, 128256, 131072)
        | _LLAMA3
        | _TIED
        | {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
        "meta-llama/Llama-3.2-1B",
        8192,
        4e-4,
    ),
    "baichuan2-7b": Preset(
        _shape(32, 4096, 11008, 32, 32, 125696, 4096) | _BAICHUAN2,
        "baichuan-inc/Baichuan2-7B-Base",
        4096,
        2e-4,
        {"max_z_loss_coeff": 2e-4},
    ),
    "baichuan2-13b": Preset(
        _shape(40, 5120, 13696, 40, 40, 125696, 4096) | _BAICHUAN2 | {"position_embedding_type": "alibi"},
        "baichuan-inc/Baichuan2-13B-Base",
        4096,
        1.5e-4,
        {"max_z_loss_coeff": 2e-4},
    ),
    "mixtral-8x7b": Preset(
        _shape(32, 4096, 14336, 32, 8, 32000, 32768)
        | {"rotary_base": 1_000_000, "num_experts": 8, "moe_router_topk": 2},
        "mistralai/Mixtral-8x7B-v0.1",
        4096,
        2e-4,
        _balanced_by("aux_loss", 1e-2),
    ),
    "qwen3-0.6b": Preset(
        _shape(28, 1024, 3072, 16, 8, 151936, 40960) | _QWEN3 | _TIED, "Qwen/Qwen3-0.6B-Base", 4096, 5e-4
    ),
    "qwen3-30b-a3b": Preset(
        _shape(48, 2048, 6144, 32, 4, 151936, 40960)
        | _QWEN3
        | {"num_experts": 128, "moe_router_topk": 8, "moe_ffn_hidden_size": 768},
        "Qwen/Qwen3-30B-A3B-Base",
        4096,
        3e-4,
        _balanced_by("global_aux_loss", 1e-3),
    ),
    "glm-4.7": Preset(
        _shape(92, 5120, 12288, 96, 8, 151552, 202752) | _GLM,
        "zai-org/GLM-4.7",
        4096,
        2e-4,
        _balanced_by("seq_aux_loss", 1e-4),
    ),
}
