"""What Gemma and OLMo do around attention's input: a RoPE of their own for windowed layers, and a scaled embedding."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

from pretrain_engine.kernels.attention import window_left_of
from pretrain_engine.layers.stage import Stage
from pretrain_engine.models.attention import Attention
from pretrain_engine.runtime.megatron_compat import surgery


def install_local_rope(stage: Stage) -> None:
    keywords = stage.keywords
    if not keywords["rotary_base_local"]:
        return
    rope = RotaryEmbedding(
        keywords["kv_channels"],
        keywords["rotary_percent"],
        rotary_interleaved=keywords["rotary_interleaved"],
        rotary_base=keywords["rotary_base_local"],
        cp_group=stage.groups.cp,
    )
    for layer, spec in stage.layers():
        if isinstance(spec.attention, Attention) and window_left_of(stage.config, layer.layer_number) is not None:
            surgery.drop_the_yarn_factor(layer.self_attention)
            hook = partial(_with_local_angles, rope, stage.config.context_parallel_size)
            layer.self_attention.register_forward_pre_hook(hook, with_kwargs=True)


def _with_local_angles(rope: Any, cp: int, _attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The model gives every layer the same angles. Those of a packed batch are whole, and others this rank's share."""
    is_packed = kwargs.get("packed_seq_params") is not None
    length = len(kwargs["rotary_pos_emb"]) * (1 if is_packed else cp)
    return args, kwargs | {"rotary_pos_emb": rope(length, packed_seq=is_packed)}


def install_embedding_scale(stage: Stage) -> None:
    if not stage.keywords["scale_embeddings"]:
        return
    # Rounded to the weights' type, as in transformers.
    scale = torch.tensor(stage.config.hidden_size**0.5, dtype=stage.config.params_dtype, device="cpu").item()
    for module in stage.built.modules():
        if isinstance(module, LanguageModelEmbedding):
            module.word_embeddings.register_forward_hook(lambda _module, _ids, rows: rows * scale)
