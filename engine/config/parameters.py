"""Counts the built-in model's parameters, without vocabulary padding and the routers' balancing bias."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pretrain_engine.config.model_keywords import complete


@dataclass(frozen=True)
class Parameters:
    """Of one of each part."""

    attention: int
    norms: int  # of a layer
    dense_mlp: int
    expert: int
    shared_expert: int
    router: int
    embedding: int
    positions: int
    total: int
    active: int  # those that one token meets

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Parameters":
        m = complete(keywords)
        hidden, head, has_biases = m["hidden_size"], m["kv_channels"], not m["disable_bias_linear"]
        per_norm, experts = 2 if m["normalization"] == "LayerNorm" else 1, m["num_experts"] or 0

        def mlp(width: int | None) -> int:
            first = (width or 0) * (2 if m["swiglu"] or m["quick_geglu"] else 1)
            return int((first + width) * hidden + has_biases * (first + hidden)) if width else 0

        queries = m["num_attention_heads"] * head
        projected = queries * (2 if m["attention_output_gate"] else 1) + 2 * m["num_query_groups"] * head
        attention = (projected + queries) * hidden + m["add_qkv_bias"] * projected + has_biases * hidden
        norms = per_norm * (2 * hidden + 2 * head * m["qk_layernorm"])
        dense, expert = mlp(m["ffn_hidden_size"]), mlp(m["moe_ffn_hidden_size"])
        shared = mlp(m["moe_shared_expert_intermediate_size"]) + hidden * m["moe_shared_expert_gate"]
        router, embedding = experts * (hidden + has_biases), m["vocab_size"] * hidden
        positions = m["max_position_embeddings"] * hidden * (m["position_embedding_type"] == "learned_absolute")

        sparse = sum(m["moe_layer_freq"]) if experts else 0
        total = m["num_layers"] * (attention + norms) + (m["num_layers"] - sparse) * dense
        total += sparse * (experts * expert + shared + router)
        total += embedding * (2 if m["untie_embeddings_and_output_weights"] else 1) + positions + per_norm * hidden
        idle = sparse * (experts - m["moe_router_topk"]) * expert
        return cls(attention, norms, dense, expert, shared, router, embedding, positions, total, total - idle)
