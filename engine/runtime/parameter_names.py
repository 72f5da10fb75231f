"""Names for a model's parameters that are the same on every layout and with both kernel sets.

`named_parameters` numbers each stage's layers and each rank's experts from 0, and TE's modules hold their norms.
"""

import re
from typing import Any

import torch
from megatron.core.transformer.transformer_layer import BaseTransformerLayer

from pretrain_engine.runtime.shards import entries_by_tensor

# A checkpoint's keys follow TE's modules. The names follow the `local` ones, in which each norm stands by itself.
_NAME_OF_KEY = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "linear_q_up_proj.layer_norm_": "q_latent_layernorm.",
    "linear_kv_up_proj.layer_norm_": "kv_latent_layernorm.",
    "experts.experts.": "experts.",
}
_WITHOUT_A_NUMBER = re.compile(r"\blayers\.(?!\d)")  # a checkpoint stacks the layers under one key


def parameter_names(model: Any) -> dict[torch.Tensor, str]:
    """A layer's experts share their names, and so do tied weights."""
    entries = entries_by_tensor([model])
    layer_numbers = {
        parameter: module.layer_number - 1
        for module in model.modules()
        if isinstance(module, BaseTransformerLayer)
        for parameter in module.parameters()
    }
    names = {}
    for local_name, parameter in model.named_parameters():
        name = entries[parameter].key if parameter in entries else local_name
        for key, replacement in _NAME_OF_KEY.items():
            name = name.replace(key, replacement)
        if parameter in layer_numbers:
            name = _WITHOUT_A_NUMBER.sub(f"layers.{layer_numbers[parameter]}.", name, count=1)
        names[parameter] = name
    return names


def stacks_layers(key: str) -> bool:
    return bool(_WITHOUT_A_NUMBER.search(key))


def is_stacked(key: str, name: str) -> bool:
    """Whether a checkpoint's key holds all layers' tensors, of which the name stands for one."""
    return stacks_layers(key) and not stacks_layers(name)
