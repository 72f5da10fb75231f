"""Puts other modules into Megatron's built layers, and keeps the layers' own records of them true."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.models.gpt import gpt_model
from megatron.core.transformer.identity_op import IdentityOp


def for_stock_specs(config: Any) -> Any:
    """Megatron's spec functions refuse a config with a delta net. Ours takes the place of plain attention later."""
    if config.experimental_attention_variant not in ("gdn", "gated_delta_net"):
        return config
    plain = copy.copy(config)
    plain.experimental_attention_variant = None
    return plain


def replace_attention(layer: Any, attention: torch.nn.Module, norm: torch.nn.Module) -> None:
    """The norm before it then stands alone, under its own key. TE had it inside the attention that is gone."""
    layer.self_attention = attention
    layer.input_layernorm = norm
    layer._input_layernorm_returns_residual = False
    shared = layer.submodules_config  # with the other layers of its spec
    keys = {ours: theirs for ours, theirs in shared.sharded_state_dict_keys_map.items() if ours != "input_layernorm."}
    layer.submodules_config = replace(shared, sharded_state_dict_keys_map=keys)


def remove_norms_before_blocks(layer: Any) -> None:
    layer.input_layernorm = IdentityOp()
    layer.pre_mlp_layernorm = IdentityOp()
    layer.recompute_input_layernorm = False
    layer.recompute_pre_mlp_layernorm = False
    layer._input_layernorm_returns_residual = False
    layer._pre_mlp_layernorm_returns_residual = False


def yarn_factor(attention: Any) -> float:
    """What RoPE multiplies by."""
    return float(attention._yarn_concentration_factor)


def drop_the_yarn_factor(attention: Any) -> None:
    attention._yarn_concentration_factor = 1.0


def predict_further_tokens(gpt: Any, attach_loss: Callable[[dict[str, Any]], torch.Tensor]) -> None:
    """In the place of Megatron's own modules and loss. `attach_loss` gets the arguments of the model's last step."""
    postprocess = gpt._postprocess

    def with_our_modules(**call: Any) -> Any:
        if gpt.training and torch.is_grad_enabled():
            call["hidden_states"] = attach_loss(call)
        with patch.object(gpt_model, "process_mtp_loss", lambda hidden_states, **_: hidden_states):
            return postprocess(**call | {"mtp_in_postprocess": False})

    gpt._postprocess = with_our_modules
