"""What keywords ask of a model that Megatron's config cannot say. It is applied to any provider's model."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.model_keywords import complete
from pretrain_engine.kernels.attention import FusedAttention


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def amend(model: Any, settings: Settings) -> None:
    modules = list(model.modules())
    if settings.openai_gelu and not model.config.bias_activation_fusion:  # Megatron's fused GELU is that form
        for holder in (model.config, *modules):
            if getattr(holder, "activation_func", None) is F.gelu:
                holder.activation_func = gelu_tanh
    if (
        settings.rope_low_freq_factor
        or settings.rope_high_freq_factor
        or settings.rope_original_max_position_embeddings
    ):
        for module in modules:
            if isinstance(rope := getattr(module, "rotary_pos_emb", None), RotaryEmbedding):
                _scale_again(rope, module.rotary_base, complete(settings.as_keywords()))
    if settings.position_embedding_type == "alibi":
        for module in modules:
            if not isinstance(getattr(module, "core_attention", None), FusedAttention | None):
                raise ConfigError(
                    Problem(
                        "position_embedding_type='alibi' needs the engine's attention, and the model has another.",
                        "Build its layers with Megatron's spec functions.",
                        keywords=["position_embedding_type"],
                    )
                )


def _scale_again(rope: Any, base: float, keywords: dict[str, Any]) -> None:
    """`GPTModel` passes on only the factor of Llama 3's scaling."""
    pairs = torch.arange(len(rope.inv_freq), dtype=torch.float32, device=rope.inv_freq.device)
    rope.inv_freq = rope._apply_scaling(
        1 / base ** (pairs / len(pairs)),
        factor=keywords["rope_scaling_factor"],
        low_freq_factor=keywords["rope_low_freq_factor"],
        high_freq_factor=keywords["rope_high_freq_factor"],
        original_max_position_embeddings=keywords["rope_original_max_position_embeddings"],
    )
