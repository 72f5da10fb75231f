"""Multi-head latent attention on either kernel set, with the checkpoint keys and the arithmetic of Megatron's."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.module import MegatronModule

from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.kernels.elementwise import rope
from pretrain_engine.layers.stage import ReplicatedLinear, Stage, for_own_heads, refuse_packed_form
from pretrain_engine.models import latent_attention
from pretrain_engine.runtime.megatron_compat import surgery

# TE holds each norm inside the layer after it.
_KEY_OF_NORM = {
    "q_latent_layernorm.": "linear_q_up_proj.layer_norm_",
    "kv_latent_layernorm.": "linear_kv_up_proj.layer_norm_",
}


class LatentSelfAttention(MegatronModule):
    def __init__(
        self, stage: Stage, spec: latent_attention.LatentAttention, layer_number: int, rope_factor: float
    ) -> None:
        config = stage.config
        super().__init__(config)
        self.spec = spec
        self.tp_group = stage.groups.tp
        self._rope_factor = rope_factor
        self._rotates = not (config.no_rope_freq and config.no_rope_freq[layer_number - 1])
        eps = stage.keywords["latent_layernorm_epsilon"]

        queries = spec.heads * spec.query_size
        if spec.query_rank:
            self.linear_q_down_proj = ReplicatedLinear(config, spec.hidden_size, spec.query_rank)
            self.q_latent_layernorm = stage.norm(spec.query_rank, eps) if spec.query_norm else torch.nn.Identity()
            self.linear_q_up_proj = stage.column_linear(spec.query_rank, queries)
        else:
            self.linear_q_proj = stage.column_linear(spec.hidden_size, queries)
        self.linear_kv_down_proj = ReplicatedLinear(config, spec.hidden_size, spec.key_rank + spec.rope_size)
        self.kv_latent_layernorm = stage.norm(spec.key_rank, eps) if spec.key_norm else torch.nn.Identity()
        self.linear_kv_up_proj = stage.column_linear(spec.key_rank, spec.heads * (spec.plain_size + spec.value_size))

        of_the_kernel = copy.copy(config)
        of_the_kernel.kv_channels = spec.kernel_size
        exchange = config.cp_comm_type
        self.core_attention = stage.backend.core_attention()(
            config=of_the_kernel,
            layer_number=layer_number,
            attn_mask_type=AttnMaskType.causal,
            attention_type="self",
            softmax_scale=spec.softmax_scale,
            cp_comm_type=exchange[layer_number - 1] if isinstance(exchange, list) else exchange,
            pg_collection=stage.groups,
        )
        self.linear_proj = stage.row_linear(spec.heads * spec.value_size, spec.hidden_size, bias=spec.has_output_bias)

    def forward(
        self,
        hidden_states: torch.Tensor,  # [sequence, batch, hidden]
        attention_mask: torch.Tensor | None,
        rotary_pos_emb: torch.Tensor | None = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> Any:
        refuse_packed_form(packed_seq_params, "multi_latent_attention")
        spec = self.spec
        query = self._queries(hidden_states).unflatten(-1, (-1, spec.query_size))
        plain_query, rope_query = query.split([spec.plain_size, spec.rope_size], -1)

        latent, rope_key = self.linear_kv_down_proj(hidden_states).split([spec.key_rank, spec.rope_size], -1)
        both, _ = self.linear_kv_up_proj(self.kv_latent_layernorm(latent.contiguous()))
        plain_key, value = both.unflatten(-1, (query.size(2), -1)).split([spec.plain_size, spec.value_size], -1)
        rope_key = for_own_heads(rope_key.contiguous(), self.config, self.tp_group).unsqueeze(2)

        if rotary_pos_emb is not None and self._rotates:
            rope_query = self._turned(rope_query, rotary_pos_emb)
            rope_key = self._turned(rope_key, rotary_pos_emb)
        query = torch.cat([plain_query, rope_query], -1)
        key = torch.cat([plain_key, rope_key.expand(-1, -1, query.size(2), -1)], -1)

        padded = [_padded(tensor, spec.kernel_size) for tensor in (query, key, value)]
        context = self.core_attention(
            *padded, attention_mask, attn_mask_type=AttnMaskType.causal, attention_bias=attention_bias
        )
        return self.linear_proj(context.unflatten(-1, (-1, spec.kernel_size))[..., : spec.value_size].flatten(2))

    def _queries(self, hidden_states: torch.Tensor) -> Any:
        if not self.spec.query_rank:
            return self.linear_q_proj(hidden_states)[0]
        return self.linear_q_up_proj(self.q_latent_layernorm(self.linear_q_down_proj(hidden_states)))[0]

    def _turned(self, x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        """Neighbours are a pair here, and the kernel pairs the halves. Queries and keys are reordered alike."""
        return rope(x.unflatten(-1, (-1, 2)).mT.flatten(-2), angles, self._rope_factor)

    def set_for_recompute_input_layernorm(self) -> None:
        """Megatron asks it of an FP8 layer. Ours keep their input as it is."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        entries: dict[str, Any] = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        apply_prefix_mapping(entries, {prefix + ours: prefix + theirs for ours, theirs in _KEY_OF_NORM.items()})
        return entries


def _padded(heads: torch.Tensor, size: int) -> torch.Tensor:
    """Zeros change no score, and give zeros in the result."""
    return heads.contiguous() if heads.size(-1) == size else F.pad(heads, (0, size - heads.size(-1)))


def install(stage: Stage) -> None:
    for layer, spec in stage.layers():
        # A user's provider may have built Megatron's.
        if isinstance(spec.attention, latent_attention.LatentAttention) and type(layer.self_attention) is SelfAttention:
            raise_if_any(latent_attention.problems_of_ours(stage.settings))
            factor = surgery.yarn_factor(layer.self_attention)
            attention = LatentSelfAttention(stage, spec.attention, layer.layer_number, factor)
            surgery.replace_attention(layer, attention, stage.norm(spec.norm.width))
