"""Changes to the modules of a built model, for what Megatron's config cannot say."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_layer import TransformerLayer


def replace_activation(model: Any, old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """Some modules have copied the function from their config, and a shared expert has copied the config."""
    for module in model.modules():
        for holder in (module, getattr(module, "config", None)):
            if holder is not None and getattr(holder, "activation_func", None) is old:
                holder.activation_func = new


def scale_frequencies(rope: RotaryEmbedding, base: float, **scaling: float) -> None:
    """Applies Llama 3's scaling anew. The constructor takes only its factor."""
    pairs = torch.arange(len(rope.inv_freq), dtype=torch.float32, device=rope.inv_freq.device)
    rope.inv_freq = rope._apply_scaling(1 / base ** (pairs / len(pairs)), **scaling)


def use_te_checkpoint_keys(model: torch.nn.Module) -> None:
    """Megatron's local spec saves the norm before experts under a dense layer's key. TE's spec does not."""
    for layer in model.modules():
        if isinstance(layer, TransformerLayer) and isinstance(layer.mlp, MoELayer):
            layer.submodules_config.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)


def count_loss_by_token(model: Any) -> None:
    """Also for a config that a provider has made by hand, and for the routers that have copied it."""
    for holder in (model.config, *model.modules()):
        if hasattr(holder, "calculate_per_token_loss"):
            holder.calculate_per_token_loss = True


def recompute_behind_frozen_weights(model: Any) -> None:
    """A recomputed layer gets no gradients unless its input needs one, and a frozen embedding's output needs none."""
    if model.config.recompute_granularity is None:
        return
    for module in model.modules():
        if isinstance(module, LanguageModelEmbedding):
            module.register_forward_hook(_needing_a_gradient)


def _needing_a_gradient(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
    if output.requires_grad or not torch.is_grad_enabled():
        return output
    return output.detach().requires_grad_()
