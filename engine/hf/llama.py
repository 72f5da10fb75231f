"""The Llama family: how our architecture and tensors are named and arranged in transformers."""

from collections.abc import Iterator
from typing import Any

import torch

from pretrain_engine.config.errors import ConfigError

# What `LlamaForCausalLM` computes. A model that differs in any of these is not one.
_FIXED = {
    "class": "GPTModel",
    "own_modules": [],
    "normalization": "RMSNorm",
    "activation": "silu",
    "gated_linear_unit": True,
    "position_embedding_type": "rope",
    "rotary_percent": 1.0,
    "softmax_type": "vanilla",
}
_ABSENT = """
    num_moe_experts qk_layernorm qk_l2_norm attention_output_gate apply_residual_connection_post_layernorm
    rotary_interleaved no_rope_freq window_size softmax_scale attn_logit_softcapping glu_linear_offset
    activation_func_clamp_value activation_func_tanh_clamp_scale use_mup multi_latent_attention
    layernorm_zero_centered_gamma
""".split()

_LAYERS = "decoder.layers."
_WHOLE = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": "lm_head.weight",
}
_IN_A_LAYER = {  # the start of our key, and the tensors that it holds
    "self_attention.linear_qkv.layer_norm_": ["input_layernorm"],
    "self_attention.linear_qkv.": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj.": ["self_attn.o_proj"],
    "mlp.linear_fc1.layer_norm_": ["post_attention_layernorm"],
    "mlp.linear_fc1.": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.": ["mlp.down_proj"],
}


def _differences(model: dict[str, Any]) -> Iterator[str]:
    yield from (f"{name}={model[name]!r}" for name, value in _FIXED.items() if model.get(name, value) != value)
    yield from (f"{name}={model[name]!r}" for name in _ABSENT if model.get(name))
    if model["add_qkv_bias"] and not model["add_bias_linear"]:
        yield "add_qkv_bias=True without the other biases"
    if model.get("rope_scaling_factor") and model["rotary_seq_len_interpolation_factor"]:
        yield "two kinds of RoPE scaling at once"


def _refuse(differences: list[str]) -> None:
    if differences:
        raise ConfigError(
            f"This model has {', '.join(differences)}, which transformers' Llama does not. "
            "This release exports only Llama-style models; the checkpoint stays usable for training."
        )


def config_fields(model: dict[str, Any]) -> dict[str, Any]:
    """The fields of a `LlamaConfig`, from the architecture in a checkpoint's description."""
    _refuse(list(_differences(model)))
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": float(model["rotary_base"])}
    if factor := model["rotary_seq_len_interpolation_factor"]:
        rope |= {"rope_type": "linear", "factor": float(factor)}
    elif factor := model["rope_scaling_factor"]:  # Megatron has Llama 3's other values built in
        rope |= {
            "rope_type": "llama3",
            "factor": float(factor),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    return {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": model["vocab_size"],
        "hidden_size": model["hidden_size"],
        "intermediate_size": model["ffn_hidden_size"],
        "num_hidden_layers": model["num_layers"],
        "num_attention_heads": model["num_attention_heads"],
        "num_key_value_heads": model["num_query_groups"],
        "head_dim": model["kv_channels"],
        "max_position_embeddings": model["max_position_embeddings"],
        "rms_norm_eps": model["layernorm_epsilon"],
        "tie_word_embeddings": model["tied_embeddings"],
        "attention_bias": model["add_bias_linear"],
        "mlp_bias": model["add_bias_linear"],
        "rope_parameters": rope,
    }


def tensors(weights: dict[str, torch.Tensor], model: dict[str, Any]) -> dict[str, torch.Tensor]:
    """transformers' tensors from a checkpoint's, without vocabulary padding. Empties `weights` as it goes."""
    result, unknown = {}, []
    for key in list(weights):
        tensor = weights.pop(key)
        kind = "bias" if key.endswith("bias") else "weight"
        if key in _WHOLE:
            result[_WHOLE[key]] = (tensor[: model["vocab_size"]] if tensor.dim() == 2 else tensor).clone()
        elif names := _IN_A_LAYER.get(key.removeprefix(_LAYERS).removesuffix(kind)):
            for layer, fused in enumerate(tensor):
                for name, part in zip(names, _unfused(fused, len(names), model), strict=True):
                    result[f"model.layers.{layer}.{name}.{kind}"] = part.clone()
        else:
            unknown.append(f"the tensor {key}")
    _refuse(unknown)
    return result


def _unfused(fused: torch.Tensor, parts: int, model: dict[str, Any]) -> list[torch.Tensor]:
    if parts < 3:
        return list(fused.chunk(parts))
    # Megatron keeps the rows by key group: that group's query heads, then its key, then its value.
    groups, size = model["num_query_groups"], model["kv_channels"]
    queries = model["num_attention_heads"] // groups * size
    return [part.flatten(0, 1) for part in fused.unflatten(0, (groups, -1)).split([queries, size, size], 1)]
