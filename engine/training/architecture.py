"""Reads the architecture from the model that was built, which may differ from what keywords said."""

import argparse
import math
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel

from pretrain_engine.config.keywords import Settings
from pretrain_engine.runtime.chunks import Chunks
from pretrain_engine.runtime.ranks import Ranks
from pretrain_engine.runtime.shards import shards_of, tensor_entries

# The fields of Megatron's config that change what the layers compute.
_CONFIG_FIELDS = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels normalization
    layernorm_epsilon layernorm_zero_centered_gamma gated_linear_unit add_bias_linear add_qkv_bias qk_layernorm
    qk_l2_norm attention_output_gate apply_residual_connection_post_layernorm rotary_interleaved no_rope_freq
    window_size window_attn_skip_freq softmax_scale softmax_type attn_logit_softcapping glu_linear_offset
    activation_func_clamp_value activation_func_tanh_clamp_scale use_mup multi_latent_attention num_moe_experts
    moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate moe_router_topk
    moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_num_groups
    moe_router_group_topk moe_router_enable_expert_bias
""".split()
_YARN_FIELDS = """
    yarn_rotary_scaling_factor yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_mscale
    yarn_mscale_all_dim yarn_correction_range_round_to_int
""".split()
_KNOWN_PACKAGES = ("megatron", "torch", "transformer_engine", "apex", "pretrain_engine")


@dataclass(frozen=True)
class Architecture:
    facts: dict[str, Any]  # for a checkpoint's description
    tensor_keys: set[str]
    parameters: int  # without vocabulary padding


def read_architecture(trainer: Chunks, settings: Settings, args: argparse.Namespace, ranks: Ranks) -> Architecture:
    """Every rank must call it."""
    sizes = {}
    for entry in (entry for model in trainer.models for entry in tensor_entries(model)):
        for shard in shards_of(entry):
            rows, *rest = shard.global_shape or (1,)
            rows = args.token_id_limit or rows if shard.allow_shape_mismatch else rows
            sizes[shard.key] = rows * math.prod(rest) if isinstance(entry.data, torch.nn.Parameter) else 0
    classes = {type(module) for model in trainer.models for module in model.modules()}
    own = {kind.__name__ for kind in classes if kind.__module__.split(".")[0] not in _KNOWN_PACKAGES}
    for their_sizes, theirs in ranks.gather((sizes, own)):
        sizes, own = sizes | their_sizes, own | theirs

    config, model = trainer.config, trainer.models[0]
    activation = getattr(config.activation_func, "__name__", "unknown")
    is_tanh = activation == "gelu" and config.bias_activation_fusion
    facts = {name: getattr(config, name, None) for name in _CONFIG_FIELDS} | {
        "class": type(model).__name__,
        "own_modules": sorted(own),
        "activation": "gelu_tanh" if is_tanh else activation,
    }
    if isinstance(model, GPTModel):
        rope = getattr(model, "rotary_pos_emb", None)
        is_alibi = settings.position_embedding_type == "alibi"
        facts |= {name: getattr(config, name) for name in _YARN_FIELDS if hasattr(config, name)}
        facts |= {
            "vocab_size": args.token_id_limit,
            "max_position_embeddings": model.max_position_embeddings,
            "tied_embeddings": model.share_embeddings_and_output_weights,
            "position_embedding_type": "alibi" if is_alibi else model.position_embedding_type,
            "rotary_base": model.rotary_base,
            "rotary_percent": model.rotary_percent,
            "rope_scaling_factor": args.rope_scaling_factor if model.rotary_scaling else None,
            "rotary_seq_len_interpolation_factor": getattr(rope, "seq_len_interpolation_factor", None),
        }
    return Architecture(facts, set(sizes), int(sum(sizes.values())))
