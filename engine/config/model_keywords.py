"""The keywords that say which function a model computes, and a form in which two models can be compared."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from pretrain_engine.config.flag_policy import matches
from pretrain_engine.config.layer_patterns import layer_pattern
from pretrain_engine.config.table import TABLE
from pretrain_engine.config.table.rows import Effect, default_of

type Model = dict[str, Any]

# What decides the model's tensors, which a checkpoint therefore locks.
SHAPE = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels swiglu normalization
    untie_embeddings_and_output_weights disable_bias_linear add_qkv_bias qk_layernorm position_embedding_type
    layernorm_zero_centered_gamma num_experts moe_ffn_hidden_size moe_layer_freq
    moe_shared_expert_intermediate_size vocab_size
""".split()
_WHEN_UNSET = {
    "rotary_base": 10000,
    "rope_low_freq_factor": 1.0,
    "rope_high_freq_factor": 4.0,
    "rope_original_max_position_embeddings": 8192,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
    "moe_router_topk": 2,
}


@cache
def _defaults() -> Model:
    return {name: default_of(name) for name, row in TABLE.items() if row.effect is Effect.MODEL} | _WHEN_UNSET


def is_model_keyword(name: str) -> bool:
    return name in _defaults()


def of_the_model(keywords: Mapping[str, Any]) -> Model:
    return {name: value for name, value in keywords.items() if is_model_keyword(name) and value is not None}


def window_of(window_size: Any) -> Any:
    """As a list, where it is in Megatron's notation."""
    return [int(each) for each in re.findall(r"-?\d+", window_size)] if isinstance(window_size, str) else window_size


def complete(keywords: Mapping[str, Any]) -> Model:
    """Every keyword of the model, with the value that takes effect. One that nothing reads has its default."""
    model = _defaults() | of_the_model(keywords)

    def reset(patterns: str) -> None:
        model.update({name: default for name, default in _defaults().items() if matches(name, patterns)})

    model["kv_channels"] = model["kv_channels"] or model["hidden_size"] // model["num_attention_heads"]
    model["add_qkv_bias"] = model["add_qkv_bias"] or not model["disable_bias_linear"]
    if (positions := model["position_embedding_type"]) not in ("rope", "yarn"):
        reset("rotary_* no_rope_freq")
    if positions != "rope" or not model["use_rope_scaling"]:
        reset("use_rope_scaling rope_scaling_factor rope_*_freq_factor rope_original_*")
    if positions != "yarn" and not model["multi_latent_attention"]:
        reset("yarn_* mscale* rotary_scaling_factor")
    if not model["use_mup"]:
        reset("mup_*")
    layers = range(model["num_layers"])
    model |= {name: layer_pattern(model[name]) for name in ("window_attn_skip_freq", "moe_layer_freq")}
    if isinstance(every := model["window_attn_skip_freq"], int):
        model["window_attn_skip_freq"] = [int((layer + 1) % every != 0) for layer in layers]
    model["window_size"] = window_of(model["window_size"])
    if (
        not model["window_size"]
        or model["window_size"][0] < 0
        or not any(windowed := model["window_attn_skip_freq"] or [1])
    ):
        reset("window_*")
    else:
        model["window_size"] = list(model["window_size"])
        model["window_attn_skip_freq"] = None if all(windowed) else windowed
    if isinstance(every := model["moe_layer_freq"], int):
        model["moe_layer_freq"] = [int(layer % every == 0) for layer in layers]
    if not model["num_experts"] or not any(model["moe_layer_freq"]):
        reset("num_experts moe_*")
        return model
    model["moe_ffn_hidden_size"] = model["moe_ffn_hidden_size"] or model["ffn_hidden_size"]
    if model["moe_router_score_function"] != "softmax":
        reset("moe_router_pre_softmax")
    if model["moe_router_topk_scaling_factor"] == 1:
        reset("moe_router_topk_scaling_factor")
    if model["moe_router_num_groups"] == model["moe_router_group_topk"] or not model["moe_router_group_topk"]:
        reset("moe_router_num_groups moe_router_group_topk")
    return model


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The keywords by which two models compute different things."""
    one, other = complete(one), complete(other)
    has_dense_layers = not all(model["num_experts"] and all(model["moe_layer_freq"]) for model in (one, other))
    names = (name for name in one if has_dense_layers or name != "ffn_hidden_size")
    return [name for name in names if not _is_same(one[name], other[name])]


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other)
    return bool(one == other or not (one or other))


def changes_a_tensor(name: str, before: Any, now: Any) -> bool:
    return name in SHAPE and not (name == "position_embedding_type" and {before, now} == {"rope", "yarn"})
