"""The gated delta net, in the place of a layer's attention. tp and cp both deal out its key heads."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.module import MegatronModule
from torch.utils.checkpoint import checkpoint

from pretrain_engine.config.errors import raise_if_any
from pretrain_engine.kernels import zigzag
from pretrain_engine.kernels.attention import holds_document_ids, require_isolation
from pretrain_engine.kernels.delta_rule import convolved, delta_rule
from pretrain_engine.kernels.elementwise import rms_norm
from pretrain_engine.layers.stage import ReplicatedLinear, Stage, for_own_heads, refuse_packed_form, replicated
from pretrain_engine.models import delta_net
from pretrain_engine.runtime.megatron_compat import surgery
from pretrain_engine.runtime.shards import own_shards

_DECAY_RATES = (0.01, 16.0)  # the first ones, from the slowest head to the fastest


class GatedDeltaNet(MegatronModule):
    """The rows of its matrices go by key head.

    For each, `in_proj` has the query, the key, its values and their output gates, and `conv_weight` the first three.
    `gate_proj` has its values' writing strengths, and then their decays.
    """

    def __init__(self, stage: Stage, spec: delta_net.DeltaNet) -> None:
        config = stage.config
        super().__init__(config)
        self.spec = spec
        self.tp_group = stage.groups.tp
        self.cp_group = stage.groups.cp
        self._isolates = stage.settings.isolates_documents
        like: dict[str, Any] = {"dtype": config.params_dtype, "device": torch.cuda.current_device()}

        self.in_proj = stage.column_linear(spec.hidden_size, spec.projected_width)
        self.gate_proj = ReplicatedLinear(config, spec.hidden_size, 2 * spec.value_heads)
        self.out_proj = stage.row_linear(spec.value_width, spec.hidden_size)

        channels = spec.convolved_width // self.tp_group.size()
        self.conv_weight = torch.nn.Parameter(torch.empty(channels, 1, spec.taps, **like))
        tensor_parallel.set_tensor_model_parallel_attributes(self.conv_weight, True, 0, 1)
        if config.perform_initialization:
            torch.nn.init.uniform_(self.conv_weight, -1 / math.sqrt(spec.taps), 1 / math.sqrt(spec.taps))

        self.A_log = replicated(torch.linspace(*_DECAY_RATES, spec.value_heads).log().to(**like), config)
        self.dt_bias = replicated(torch.ones(spec.value_heads, **like), config)
        self.out_norm_weight = torch.nn.Parameter(torch.ones(spec.value_size, **like))
        vars(self.out_norm_weight)["sum_gradients_across_tp_domain"] = True  # all heads share it

    def forward(
        self,
        hidden_states: torch.Tensor,  # [sequence, batch, hidden]
        attention_mask: torch.Tensor | None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> Any:
        refuse_packed_form(packed_seq_params, delta_net.VARIANT)
        documents = attention_mask if holds_document_ids(attention_mask) else None
        if self._isolates:
            require_isolation(documents, None)
        heads = self.spec.key_heads // self.tp_group.size()
        projected = self.in_proj(hidden_states)[0].unflatten(-1, (heads, -1))
        gates = for_own_heads(self._gates(hidden_states), self.config, self.tp_group)
        gates = gates.narrow(2, self.tp_group.rank() * heads, heads)
        conv_weight = self.conv_weight.view(heads, -1, self.spec.taps).chunk(self.cp_group.size())[self.cp_group.rank()]

        # The rule's own tensors take several times the projection's memory, and are cheap to compute again.
        inputs = (self._to_whole_sequence(projected), self._to_whole_sequence(gates), conv_weight, documents)
        mixed = checkpoint(self._mix, *inputs, use_reentrant=False, preserve_rng_state=False)
        return self.out_proj(self._to_own_tokens(mixed).flatten(2))

    def _gates(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """[sequence, batch, key heads, 2, value heads of each] in FP32: the strength, and the decay's logarithm."""
        key_heads = self.spec.key_heads
        strength, step = self.gate_proj(hidden_states).float().unflatten(-1, (key_heads, 2, -1)).unbind(3)
        rate = self.A_log.float().exp().view(key_heads, -1)
        return torch.stack([strength.sigmoid(), -rate * F.softplus(step + self.dt_bias.view(key_heads, -1))], 3)

    def _mix(
        self, projected: torch.Tensor, gates: torch.Tensor, conv_weight: torch.Tensor, documents: torch.Tensor | None
    ) -> torch.Tensor:
        spec = self.spec
        values_width = spec.value_width // spec.key_heads
        inputs, output_gate = projected.split([2 * spec.key_size + values_width, values_width], -1)
        query, key, value = convolved(inputs, conv_weight, documents).split(
            [spec.key_size, spec.key_size, values_width], -1
        )
        strength, log_decay = gates.unbind(3)
        read = delta_rule(query, key, value.unflatten(-1, (-1, spec.value_size)), log_decay, strength, documents)
        normalised = rms_norm(read, self.out_norm_weight.to(read.dtype), self.config.layernorm_epsilon)
        return (normalised.flatten(3) * F.silu(output_gate.float())).to(projected.dtype)

    def _to_whole_sequence(self, x: torch.Tensor) -> torch.Tensor:
        """Trades this cp rank's tokens of all heads for all tokens of its share of the heads."""
        ranks = self.cp_group.size()
        if ranks == 1:
            return x
        return zigzag.in_order(tensor_parallel.all_to_all(self.cp_group, torch.cat(x.chunk(ranks, 2))), ranks)

    def _to_own_tokens(self, x: torch.Tensor) -> torch.Tensor:
        ranks = self.cp_group.size()
        if ranks == 1:
            return x
        return torch.cat(tensor_parallel.all_to_all(self.cp_group, zigzag.by_rank(x, ranks)).chunk(ranks), 2)

    def set_for_recompute_input_layernorm(self) -> None:
        """Megatron asks it of an FP8 layer. Ours keep their input as it is."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[Any, ...] = (), metadata: Any = None
    ) -> dict[str, Any]:
        entries: dict[str, Any] = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        return entries | own_shards(self, {"conv_weight": 0}, prefix, sharded_offsets, metadata)


def install(stage: Stage) -> None:
    if stage.keywords[delta_net.VARIANT] not in delta_net.NAMES:
        return
    stage.config.hetereogenous_dist_checkpoint = True  # (sic) layers that differ cannot be stacked under one key
    for layer, spec in stage.layers():
        # A user's provider may have built Megatron's.
        if isinstance(spec.attention, delta_net.DeltaNet) and isinstance(layer.self_attention, SelfAttention):
            raise_if_any(delta_net.problems_of_ours(stage.settings))
            surgery.replace_attention(layer, GatedDeltaNet(stage, spec.attention), stage.norm(spec.norm.width))
